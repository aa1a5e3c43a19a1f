"""`hf:NAME_OR_FOLDER`: an image model of `transformers`. `unlearn_core.models.hugging_face` opens one."""

from torch import nn

from unlearn_core.errors import InputError
from unlearn_core.models.sources.base import NetworkSource

HF_PREFIX = "hf:"


class TransformersSource(NetworkSource):
    form = "hf:NAME_OR_FOLDER"
    needs_config = True

    @staticmethod
    def build(name: str, size: int | tuple[int, int], download: bool = False, config: str = "") -> nn.Module:
        import json

        from transformers import AutoConfig, AutoModelForImageClassification

        settings = AutoConfig.for_model(**json.loads(config))
        return AutoModelForImageClassification.from_config(settings, trust_remote_code=False)


def require_transformers() -> None:
    from importlib.util import find_spec

    if find_spec("transformers") is None:
        raise InputError(
            "a Hugging Face model needs transformers: install the extra `hf`", code="missing_extra"
        )
