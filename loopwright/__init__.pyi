"""The public names. Type checkers and editors read this file, and so does `__init__.py`, to import them lazily."""

from . import dataset as dataset
from . import printing as printing
from . import workloads as workloads
from .api.collecting import collect as collect
from .api.exporting import export as export
from .api.from_torch import from_torch as from_torch
from .api.kernel import Kernel as Kernel
from .api.kernel import build as build
from .api.timing import time_calls as time_calls
from .api.training import evaluate as evaluate
from .api.training import train as train
from .api.tuning import Result as Result
from .api.tuning import tune as tune
from .comparing import compare as compare
from .cost_model.models.feature_model import FeatureModel as FeatureModel
from .cost_model.models.protocol import CostModel as CostModel
from .ir.algebra.sizes import Size as Size
from .ir.gradients import vjp as vjp
from .ir.pipeline.pipeline import Pipeline as Pipeline
from .ir.pipeline.stage import spec as spec
from .ir.schedule.schedule import Schedule as Schedule
from .ir.tracing import Reducer as Reducer
from .ir.tracing import arange as arange
from .ir.tracing import compute as compute
from .ir.tracing import erf as erf
from .ir.tracing import reduce as reduce
from .ir.tracing import trace as trace
from .jitted import jit as jit
from .measure.runtime.device import present_card as present_card
from .reports.page import report as report
from .search.rules.tilers import tiler as tiler
from .search.space import Space as Space
from .search.strategies.optuna_search import optuna_search as optuna_search
from .support.errors import Error as Error

__version__: str
