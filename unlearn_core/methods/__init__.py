"""The unlearning methods, one to a file."""

from typing import Any

from pydantic import ValidationError

from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.methods.bad_teacher import BadTeacher
from unlearn_core.methods.base import GradientMethod, Method, ModelIterator, SearchSpaceContext, UsesRetain
from unlearn_core.methods.boundary_shrink import BoundaryShrink
from unlearn_core.methods.context import MethodContext
from unlearn_core.methods.delete import Delete
from unlearn_core.methods.drop_output import DropOutput
from unlearn_core.methods.emmn import ErrorMinMaxNoise
from unlearn_core.methods.exact import Exact
from unlearn_core.methods.fresh import Fresh
from unlearn_core.methods.ftn import NoiseFineTune
from unlearn_core.methods.ftr import FineTune
from unlearn_core.methods.ga import GradientAscent
from unlearn_core.methods.iu import InfluenceUnlearning
from unlearn_core.methods.jit import JustInTime
from unlearn_core.methods.lspn import SparseNoiseFineTune
from unlearn_core.methods.lspr import SparseFineTune
from unlearn_core.methods.mask_logits import MaskLogits
from unlearn_core.methods.neggrad_plus import NegGradPlus
from unlearn_core.methods.potion import Potion
from unlearn_core.methods.potion_retrain import PotionRetrain
from unlearn_core.methods.pulse import Pulse
from unlearn_core.methods.pulse_last_layer import LastLayerPulse
from unlearn_core.methods.random_labels import RandomLabels
from unlearn_core.methods.salun import SalUn
from unlearn_core.methods.salun_zg import ZeroGlanceSalUn
from unlearn_core.methods.scramble import Scramble
from unlearn_core.methods.scrub import Scrub
from unlearn_core.methods.ssd import SelectiveDampening
from unlearn_core.methods.unsir import Unsir
from unlearn_core.options import describe_first_error

__all__ = [
    "METHODS",
    "GradientMethod",
    "Method",
    "MethodContext",
    "ModelIterator",
    "SearchSpaceContext",
    "UsesRetain",
    "create_method",
]

METHODS: dict[str, type[Method]] = {
    "fresh": Fresh,
    "scramble": Scramble,
    "drop-output": DropOutput,
    "delete": Delete,
    "pulse": Pulse,
    "pulse-last-layer": LastLayerPulse,
    "ga": GradientAscent,
    "ftr": FineTune,
    "lspr": SparseFineTune,
    "ftn": NoiseFineTune,
    "lspn": SparseNoiseFineTune,
    "iu": InfluenceUnlearning,
    "salun": SalUn,
    "salun-zg": ZeroGlanceSalUn,
    "unsir": Unsir,
    "bad-teacher": BadTeacher,
    "ssd": SelectiveDampening,
    "potion": Potion,
    "potion-retrain": PotionRetrain,
    "emmn": ErrorMinMaxNoise,
    "boundary-shrink": BoundaryShrink,
    "jit": JustInTime,
    "neggrad-plus": NegGradPlus,
    "scrub": Scrub,
    "random-labels": RandomLabels,
    "exact": Exact,
    "mask-logits": MaskLogits,
}


def create_method(method: str | Method, options: dict[str, Any]) -> Method:
    """Returns an instance of `method` with `options`, or raises `InputError`.

    Args:
        method: A registered name, or an instance whose explicitly set options `options` may override.
        options: Values for the method's fields.
    """
    if isinstance(method, Method):
        method_class, options = type(method), {**method.model_dump(exclude_unset=True), **options}
    elif not isinstance(method, str):
        raise InputError(
            f"method must be a name or an instance of a Method, not {method!r}", code="invalid_method"
        )
    elif method in METHODS:
        method_class = METHODS[method]
    else:
        raise build_unknown_name_error("method", method, METHODS)
    try:
        instance = method_class(**options)
    except ValidationError as error:
        location, message = describe_first_error(error)
        raise InputError(
            f"{location[0]}: {message}" if location else message, code="invalid_value"
        ) from error
    if not instance.rebuilds and getattr(instance, "epochs", 1) < instance.get_min_epochs():
        raise InputError(
            f"these options need at least {instance.get_min_epochs()} epochs", code="too_few_epochs"
        )
    return instance
