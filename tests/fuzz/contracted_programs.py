"""Random products whose operands are read through a window, a conversion or a gather."""

import itertools
import math

from fuzz.drawing import Drawing
from fuzz.programs import Program, Unfit

MOST_TERMS = 6e6
CHANNELS = (1, 3, 4, 8, 16, 16, 24, 32, 32, 33, 40, 64, 64, 72)
FILTERS = (8, 16, 16, 24, 32, 37, 64, 72)
SPACE = {1: (17, 40, 64, 131), 2: (4, 5, 7, 8, 9, 12, 14), 3: (3, 4, 5, 6)}
ROWS, COLUMNS = (1, 4, 8, 16, 24, 37, 64, 130), (16, 24, 64, 100, 128, 136, 256)
EPILOGUES = (
    "np.maximum({0}, 0)", "np.tanh({0} / 8)", "cast({0}, 'float32')", "np.moveaxis({0}, -1, 0)", "np.sum({0}, -1)",
    "np.max({0}, -2)", "{0}[..., ::2]", "{0}.reshape(len({0}), -1)", "{0} * {0}",
)  # fmt: skip


class ContractionDrawing(Drawing):
    def __init__(self, seed):
        super().__init__(seed)
        self.most_elements, self.dtype = math.inf, self.pick(["bfloat16", "float16"] * 4 + ["float32"])

    def program(self):
        forms = [self.convolution] * 7 + [self.quantised, self.gathered] * 2 + [self.block_scaled, self.integers]
        while True:
            try:
                result = self.pick(forms)()
                break
            except Unfit:
                self.lines = []
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            result = self.moved(ContractionDrawing.epilogue, result)
        program = Program(tuple(self.lines), (result.name,), ("tf32",) * (self.dtype == "float32")).pruned()
        return self.perhaps_differentiated(self.perhaps_differentiated(program))

    def epilogue(self, x):
        if self.chance(0.4):
            return self.emit("{0} + {1}", x, self.input(self.pick([x.shape[-1:], x.shape]), x.dtype))
        return self.emit(self.pick(EPILOGUES), x)

    def channels_last(self, shape, is_stored_first):
        if is_stored_first:
            return self.emit("np.moveaxis({0}, 1, -1)", self.input((shape[0], shape[-1], *shape[1:-1]), self.dtype))
        return self.stored(shape, self.dtype) if self.chance(0.2) else self.input(shape, self.dtype)

    def convolution(self):
        rank, is_first = self.pick([1, 2, 2, 2, 3]), self.chance(0.25)
        space, window = ([self.pick(sides) for _ in range(rank)] for sides in (SPACE[rank], (1, 2, 3, 3, 3, 5)))
        strides, dilations = ([self.pick(steps) for _ in range(rank)] for steps in ((1, 1, 1, 2, 2, 3), (1, 1, 1, 2)))
        plain = self.pick(CHANNELS), self.pick(FILTERS)
        groups, depth, filters = self.pick([(1, *plain)] * 6 + [(self.pick([2, 3]), *plain), (plain[0], 1, 1)])
        spans = [(side - 1) * step + 1 for side, step in zip(window, dilations, strict=True)]
        x = self.channels_last((self.pick([1, 2, 3, 5]), *space, groups * depth), is_first)
        x = self.emit("np.maximum({0}, 0)", x) if self.chance(0.08) else x
        if self.chance(0.8):
            pads = [self.pick([(n // 2, n // 2)] * 3 + [(n - 1, 0), (0, 1), (n, 2)]) for n in spans]
            mode = self.pick([""] * 12 + [", 'edge'", ", constant_values=1"])
            x = self.emit(f"np.pad({{0}}, {[(0, 0), *pads, (0, 0)]}{mode})", x)
        weights = self.channels_last((groups * filters, *window, depth), is_first)
        if min(n - span for n, span in zip(x.shape[1:], spans, strict=False)) < 0:
            raise Unfit
        if math.prod(x.shape) * filters * math.prod(window) / math.prod(strides) > MOST_TERMS:
            raise Unfit
        is_loop = groups == 1 and math.prod(window) <= 9 and self.chance(0.2)
        y = (self.by_loop if is_loop else self.by_windows)(x, weights, strides, dilations)
        return self.emit("np.moveaxis({0}, -1, 1)", y) if is_first else y

    def by_loop(self, x, weights, strides, dilations):
        """Add one product for each place in the window."""
        window, terms = weights.shape[1:-1], []
        for tap in itertools.product(*map(range, window)):
            sides = zip(tap, window, x.shape[1:], strides, dilations, strict=False)
            cuts = ", ".join(f"{at * gap}:{n - (side - 1 - at) * gap}:{step}" for at, side, n, step, gap in sides)
            terms.append(f"{{0}}[:, {cuts}] @ {{1}}[:, {', '.join(map(str, tap))}].T")
        return self.emit(" + ".join(terms), x, weights)

    def by_windows(self, x, weights, strides, dilations):
        rank, groups = len(strides), x.shape[-1] // weights.shape[-1]
        spans = tuple((side - 1) * gap + 1 for side, gap in zip(weights.shape[1:], dilations, strict=False))
        cuts = ", ".join([":", *(f"::{n}" for n in strides), ":", *(f"::{n}" for n in dilations)])
        patches = f"windows({{0}}, {spans}, {tuple(range(1, rank + 1))})[{cuts}]"
        space, window = "dhw"[-rank:], "trs"[-rank:]
        if groups > 1:
            apart = f"np.moveaxis({patches}, {rank + 1}, -1)"
            apart = f"{apart}.reshape(*{apart}.shape[:-1], {groups}, -1)"
            filters = f"{{1}}.reshape({groups}, -1, *{{1}}.shape[1:])"
            text = f"np.einsum('n{space}{window}gc,gk{window}c->n{space}gk', {apart}, {filters})"
            return self.emit("{0}.reshape(*{0}.shape[:-2], -1)", self.emit(text, x, weights))
        summed = [*range(rank + 2, 2 * rank + 2), rank + 1], list(range(1, rank + 2))
        spellings = [f"np.einsum('n{space}c{window},k{window}c->n{space}k', {patches}, {{1}})"] * 4 + [
            f"np.tensordot({patches}, {{1}}, {summed})",
            f"np.moveaxis({patches}, {rank + 1}, -1).reshape(-1, {{1}}[0].size) @ {{1}}.reshape(len({{1}}), -1).T",
        ]
        return self.emit(self.pick(spellings), x, weights)

    def sides(self, depths):
        rows, columns, depth = self.pick(ROWS), self.pick(COLUMNS), self.pick(depths)
        if rows * columns * depth > MOST_TERMS:
            raise Unfit
        return rows, columns, depth

    def quantised(self):
        """Multiply by weights of 8, 4 or 2 bits, with scales and perhaps zero points for groups of them."""
        (rows, columns, depth), bits = self.sides((64, 96, 128, 256, 384, 512)), self.pick([8, 8, 4, 4, 4, 2])
        x, wide = self.stored((rows, depth), self.dtype), self.pick([self.dtype] * 3 + ["float32"])
        stored = self.pick(["int8", "uint8", "float8_e4m3fn"] if bits == 8 else ["uint8"] * 3 + ["int8", "int32"])
        each = (32 if stored == "int32" else 8) // bits
        w = self.stored((columns, depth // each), stored)
        if each > 1:
            parts = ", ".join(f"{{0}} >> {n * bits} & {2**bits - 1}" for n in range(each))
            w = self.emit(f"{{0}}.reshape({columns}, -1, {self.pick([1, 1, 4, depth // each])})", w)
            join = self.pick(["stack", "concatenate"])
            w = self.emit(f"np.{join}([{parts}], -1).reshape({columns}, -1)", w)
        w = self.emit(f"cast({{0}}, {wide!r})" + self.pick(["", " - 8"]), w)
        if group := self.pick([0, 16, 32, 32, 128, depth]):
            w = self.emit(f"{{0}}.reshape({columns}, -1, {group})", w)
            w = self.emit("{0} - {1}", w, self.input((*w.shape[:2], 1), wide)) if self.chance(0.3) else w
            w = self.emit(f"({{0}} * {{1}}).reshape({columns}, -1)", w, self.input((*w.shape[:2], 1), wide))
        return self.emit(f"{{0}} @ cast({{1}}, {self.dtype!r}).T", x, w)

    def block_scaled(self):
        """Multiply FP8 factors, and scale either them or the sums of their blocks."""
        (rows, columns, depth), block = self.sides((128, 256, 384, 512)), self.pick([32, 64, 128, 128, 128])
        a, b = (self.stored((n, depth), self.pick(["float8_e4m3fn"] * 4 + ["float8_e5m2"])) for n in (rows, columns))
        a, b = (self.emit(f"cast({{0}}, 'float32').reshape(len({{0}}), -1, {block})", x) for x in (a, b))
        shared = math.gcd(columns, self.pick([1, 64, 128, 128]))
        left, right = self.stored(a.shape[:2], "float32"), self.stored((columns // shared, b.shape[1]), "float32")
        right = self.emit(f"np.repeat({{0}}, {shared}, 0)", right)
        if self.chance(0.4):
            return self.emit("(np.einsum('mbk,nbk->mnb', {0}, {1}) * {2}[:, None] * {3}).sum(-1)", a, b, left, right)
        scaled = f"cast(({{0}} * {{1}}[..., None]).reshape(len({{0}}), -1), {self.pick(['bfloat16', 'float32'])!r})"
        return self.emit("{0} @ {1}.T", self.emit(scaled, a, left), self.emit(scaled, b, right))

    def integers(self):
        rows, columns, depth = self.sides((32, 48, 100, 128, 256, 515))
        a, b = (self.stored(shape, self.pick(["int8", "int8", "uint8"])) for shape in ((rows, depth), (depth, columns)))
        if self.chance(0.4):
            a, b = (self.emit(f"cast({{0}}, {self.dtype!r})", x) for x in (a, b))
            a = self.emit("{0} * {1}", a, self.input((rows, 1), self.dtype)) if self.chance(0.7) else a
            b = self.emit("{0} * {1}", b, self.input((columns,), self.dtype)) if self.chance(0.7) else b
            return self.emit("{0} @ {1}", a, b)
        product = self.emit("cast({0}, 'int32') @ cast({1}, 'int32')", a, b)
        if self.chance(0.5):
            return product
        return self.emit("cast(cast({0}, 'float32') * {1}, 'bfloat16')", product, self.input((columns,), "float32"))

    def gathered(self):
        """Read a factor's matrix, its rows, or pages of its terms at indices that an array holds."""
        (rows, columns, depth), count = self.sides((16, 40, 64, 128, 200)), self.pick([2, 3, 5])
        taken = self.pick(["{0}[{1} % len({0})]", "np.take({0}, {1}, 0, mode='clip')", "{0}[{1} % len({0}) - 1]"])

        def gather(shape, indices):
            return self.emit(taken, self.stored(shape, self.dtype), self.input(indices, self.pick(["int32", "int64"])))

        form, page = self.pick(["experts", "experts", "rows", "columns", "pages"]), self.pick([8, 16, 64])
        if form == "experts":
            a, b = self.stored((count, rows, depth), self.dtype), gather((4, columns, depth), (count,))
        elif form == "rows":
            a, b = gather((50, depth), (rows,)), self.stored((columns, depth), self.dtype)
        elif form == "columns":
            a, b = self.stored((rows, depth), self.dtype), gather((50, depth), (columns,))
        else:
            pages = self.emit("{0}.reshape(2, -1, {0}.shape[-1])", gather((7, page, depth), (2, count)))
            if self.chance(0.5):
                return self.emit("{0} @ {1}", self.stored((2, rows, count * page), self.dtype), pages)
            a, b = self.stored((2, rows, depth), self.dtype), pages
        return self.emit("{0} @ {1}.mT", a, b)


def random_contraction(seed):
    return ContractionDrawing(seed).program()
