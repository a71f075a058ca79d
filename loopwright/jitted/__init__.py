"""`jit`: a NumPy function that takes PyTorch or CuPy arrays.

`function` looks each call up by its arguments. If it is new, or what it read has changed (`guards`), it is traced
(`signature`, `arrangements`). Each layout of its arrays (`layouts`) gets a schedule from the disk or from a search
(`schedules`), which is loaded (`launchers`) and given arrays (`runner`) of the caller's library (`places`). A call that
PyTorch must see, as under autograd (`autograd`, `derived`) or `torch.compile` (`compiling`, `dynamo_guards`), goes
through `operators`.

Once extents or floats have changed (`families`), or if PyTorch's are `symbolic`, it is traced for the widest ranges
that work (`widening`), and tuned for a part of them at a time (`windows`).
"""

from loopwright.jitted.function import Jitted, jit

__all__ = ["Jitted", "jit"]
