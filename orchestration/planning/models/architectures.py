"""Resolves a sweep file's `model` section and its data to an architecture and training recipes."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from orchestration.config.variants import SweepVariant
from orchestration.planning.data.locations import locate_read_errors, resolve_local_file
from orchestration.planning.data.sweep_dataset import SweepDataset
from orchestration.stages.training_function import TrainingFunctionCode
from orchestration.stages.user_code import UserCode, enable_user_imports
from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.class_names import (
    ClassNameIndex,
    build_class_index,
    load_imagenet_classes,
    read_class_names,
)
from unlearn_core.data.images.preprocessing import ImagePreprocessing, IntensityRange, PreprocessingOverrides
from unlearn_core.data.intensity_range import infer_intensity_range
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.errors import InputError
from unlearn_core.hardware import Precision
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.backbones import get_default_preprocessing
from unlearn_core.models.hugging_face.importer import open_hugging_face
from unlearn_core.models.sources import (
    describe_checkpoint_sources,
    get_network_source,
    get_user_module,
    resolve_network_name,
)
from unlearn_core.models.user_networks import (
    NetworkOptions,
    UserCheckpoint,
    describe_untrained_network,
    open_user_checkpoint,
)
from unlearn_core.training.initialization import InitializationKind
from unlearn_core.training.recipes import Recipe

_intensity_range_cache: WeakKeyDictionary[SampleTable, IntensityRange | None] = WeakKeyDictionary()


def capture_checkpoint_code(variant: SweepVariant) -> UserCode | None:
    """Captures the user modules that build the network of `variant`, if it has a factory."""
    model = variant.sweep.model
    module = get_user_module(model.backbone) if model.backbone else None
    with variant.root.locate_errors("model", "backbone"):
        return None if module is None else UserCode.capture(module, variant.root.base_directory)


def open_checkpoint(
    variant: SweepVariant, precision: Precision, code: UserCode | None
) -> UserCheckpoint | None:
    """Opens the checkpoint that `model.weights` names, or a Hugging Face model, if there is either.

    Args:
        variant: One combination of the sweep file's values.
        precision: The precision in which the network is to run.
        code: The result of `capture_checkpoint_code`.
    """
    model, root = variant.sweep.model, variant.root
    is_hugging_face = (
        bool(model.backbone and get_network_source(model.backbone).needs_config)
        and not variant.sweep.data.features
    )
    if not (is_hugging_face or _has_checkpoint(variant)):
        for key in ("key", "channels", "task"):
            if getattr(model, key):
                raise root.create_error(
                    ["model", key],
                    "this describes a checkpoint, and model.weights names none",
                    code="needs_checkpoint",
                )
        return None
    if model.task and model.train:
        raise root.create_error(
            ["model", "task"],
            "this describes a trained model, so it needs `train: none`",
            code="needs_trained_model",
        )
    with root.locate_errors("model", "backbone"):
        if not model.backbone:
            raise InputError(
                f"name the checkpoint's architecture: {describe_checkpoint_sources()}",
                code="missing_backbone",
            )
        backbone_name = resolve_network_name(model.backbone)
    options = NetworkOptions(
        image_size=model.image_size,
        preprocess=model.preprocess or PreprocessingOverrides(),
        channels=model.channels,
        key=model.key,
        task=model.task,
        precision=precision,
        code=code.digest if code else None,
    )
    path = resolve_local_file(root, ("model", "weights"))[0] if _has_checkpoint(variant) else None
    with locate_read_errors(root, ("model", "weights" if path else "backbone")), enable_user_imports(code):
        if path and not is_hugging_face:
            return open_user_checkpoint(path, backbone_name, options)
        from_scratch = "weights" in model.model_fields_set and model.weights is None
        return open_hugging_face(
            backbone_name, root.base_directory, options, path, pretrained=not from_scratch
        )


def _has_checkpoint(variant: SweepVariant) -> bool:
    return variant.sweep.model.weights not in (None, "imagenet") and not variant.sweep.data.features


def get_trained_model_classes(
    variant: SweepVariant, checkpoint: UserCheckpoint | None
) -> ClassNameIndex | None:
    """Returns the class names of an already trained model, or None if they are the data's classes."""
    model, root = variant.sweep.model, variant.root
    if model.classes and model.train is not None:
        raise root.create_error(
            ["model", "classes"],
            "this names a trained model's outputs, so it needs `train: none`",
            code="needs_trained_model",
        )
    if isinstance(model.classes, str):
        with locate_read_errors(root, ("model", "classes")):
            return ClassNameIndex(
                "class", read_class_names(resolve_local_file(root, ("model", "classes"))[0])
            )
    if model.classes:
        return ClassNameIndex("class", [str(name) for name in model.classes])
    if checkpoint:
        with root.locate_errors("model", "classes"):
            return (
                build_class_index(checkpoint.classes) if checkpoint.classes and model.train is None else None
            )
    return load_imagenet_classes() if model.train is None and model.weights == "imagenet" else None


def resolve_architecture(
    variant: SweepVariant,
    dataset: SweepDataset,
    precision: Precision,
    checkpoint: UserCheckpoint | None,
    code: UserCode | None,
) -> Architecture:
    """Returns the architecture of the `model` section. Errors are located at their sweep file line.

    Args:
        variant: One combination of the sweep file's values.
        dataset: Determines the classes, and may determine the image size.
        precision: The backbone's compute precision.
        checkpoint: The result of `open_checkpoint`.
        code: The result of `capture_checkpoint_code`.
    """
    model, root, catalog = variant.sweep.model, variant.root, dataset.catalog
    is_new_user_network = code is not None and not model.weights
    backbone: Backbone | None
    if catalog.width:
        for key in (*(() if is_new_user_network else ("backbone",)), "weights", "image_size", "preprocess"):
            if getattr(model, key):
                raise root.create_error(
                    ["model", key], "a features file has no images, so leave this out", code="needs_images"
                )
        backbone, width, output_count = None, catalog.width, None
        if is_new_user_network:
            backbone = _resolve_user_backbone(variant, dataset, "float32", code)
            width, output_count = backbone.shape.width, backbone.shape.outputs
    else:
        if checkpoint:
            backbone = checkpoint.backbone
        elif is_new_user_network:
            backbone = _resolve_user_backbone(variant, dataset, precision, code)
        else:
            backbone = resolve_library_backbone(variant, catalog.side or 0, precision)
        assert backbone.pixels
        with root.locate_errors("data"):
            backbone = backbone.model_copy(
                update={"pixels": _add_intensity_range(backbone.pixels, catalog.train)}
            )
        with root.locate_errors("model", "image_size"):
            width, output_count = backbone.shape.width, backbone.shape.outputs
    class_count = len(catalog.classes)
    if model.train is None:
        is_trained = backbone and backbone.pretrained and (not checkpoint or checkpoint.is_classifier)
        output_count = 2 if backbone and backbone.has_one_logit else output_count
        _validate_trained_model_options(variant, output_count if is_trained else None, class_count)
    if model.head.startswith("orc") and (model.neck or width) < class_count:
        message = (
            f"{model.head} needs a dimension for each class, "
            f"but there are {model.neck or width} for {class_count} classes"
        )
        raise root.create_error(["model", "neck" if model.neck else "head"], message, code="inapplicable_key")
    if model.head == "ridge":
        _validate_ridge_options(variant, has_backbone=backbone is not None)
    if backbone and model.train is None:
        return backbone.to_published_architecture()
    if backbone and backbone.gives_scores:
        has_other_layers = model.neck or model.head != "sfx-ce" or output_count != class_count
        if has_other_layers or model.frozen or model.public_weights:
            raise root.create_error(
                ["model"],
                "this network has no single last linear layer, so it takes no neck, head, frozen or "
                "public_weights, and needs one output for each class",
                code="needs_linear_head",
            )
        return backbone.to_published_architecture()
    return Architecture(
        backbone=backbone,
        width=width,
        classes=class_count,
        neck=model.neck,
        projection=model.projection == "joint" and model.head != "ridge",
        head=model.head,
        log_score=model.log_score and model.head in ("cos-ce", "orc-ce"),
        ridge=model.ridge if model.head == "ridge" else None,
    )


def _resolve_user_backbone(
    variant: SweepVariant, dataset: SweepDataset, precision: Precision, code: UserCode | None
) -> Backbone:
    """Returns the backbone of a factory that has no `weights`, and so is trained from scratch."""
    model, root, catalog = variant.sweep.model, variant.root, dataset.catalog
    assert model.backbone and code
    if model.frozen:
        raise root.create_error(
            ["model", "frozen"], "without model.weights there is nothing to freeze", code="needs_checkpoint"
        )
    pixels = None
    if not catalog.width:
        pixels = get_default_preprocessing(model.backbone, model.image_size, False, catalog.side or 0)
    options = NetworkOptions(
        preprocess=model.preprocess or PreprocessingOverrides(),
        inputs=catalog.width,
        precision=precision,
        code=code.digest,
    )
    with root.locate_errors("model", "backbone"), enable_user_imports(code):
        return describe_untrained_network(model.backbone, pixels, options)


def adapt_architecture_to_dataset(
    variant: SweepVariant, dataset: SweepDataset, architecture: Architecture
) -> Architecture:
    """Returns a model directory's `architecture` with the intensity range of `dataset`.

    Raises an error if the input type or width of `dataset` differs from the model's.
    """
    backbone, width = architecture.backbone, dataset.catalog.width
    expected_width = (backbone.inputs if backbone else architecture.width) or None
    if width != expected_width:
        expected_input, actual_input = (
            f"vectors of {vector_width} values" if vector_width else "images"
            for vector_width in (expected_width, width)
        )
        raise variant.root.create_error(
            ["model", "from"],
            f"this model takes {expected_input}, and the data holds {actual_input}",
            code="input_mismatch",
        )
    if not (backbone and backbone.pixels):
        return architecture
    with variant.root.locate_errors("data"):
        backbone = backbone.model_copy(
            update={"pixels": _add_intensity_range(backbone.pixels, dataset.catalog.train)}
        )
    return architecture.model_copy(update={"backbone": backbone})


def list_intensity_range_warnings(architecture: Architecture) -> list[str]:
    """Reports the inferred intensity range of float, 16-bit or 32-bit images, unless the sweep sets it."""
    pixels = architecture.backbone.pixels if architecture.backbone else None
    levels = pixels.levels if pixels else None
    if levels is None or levels.stated:
        return []
    return [
        f"The images have more than 8 bits a channel. Judging by the training images, they are read with "
        f"{levels}, and any NaN as black. To choose, set model.preprocess.levels: [BLACK, WHITE]."
    ]


def _add_intensity_range(pixels: ImagePreprocessing, train: SampleTable) -> ImagePreprocessing:
    """Returns `pixels` with the intensity range of `train`, which is computed once for each sweep."""
    if pixels.levels or not isinstance(train.reader, EncodedImages):
        return pixels
    if train not in _intensity_range_cache:
        _intensity_range_cache[train] = infer_intensity_range(pixels, train.reader, train.rows).levels
    return pixels.model_copy(update={"levels": _intensity_range_cache[train]})


def _validate_ridge_options(variant: SweepVariant, has_backbone: bool) -> None:
    """Rejects training anything besides the ridge head, since removal would then not be exact."""
    model, root = variant.sweep.model, variant.root
    if has_backbone and not model.frozen:
        raise root.create_error(
            ["model", "head"], "ridge needs fixed features: set `frozen: true`", code="needs_frozen_backbone"
        )
    if model.projection and "projection" in model.model_fields_set:
        raise root.create_error(
            ["model", "projection"],
            "ridge takes no fitted projection; leave this out",
            code="inapplicable_key",
        )


def _validate_trained_model_options(
    variant: SweepVariant, output_count: int | None, class_count: int
) -> None:
    """Rejects the options of `variant` that are incompatible with `train: none`."""
    model, root = variant.sweep.model, variant.root
    if output_count is None:
        raise root.create_error(
            ["model", "train"],
            "`none` needs the weights of a whole classifier that ends in a linear layer",
            code="needs_classifier",
        )
    if output_count != class_count:
        message = (
            f"the model has {output_count} outputs for {class_count} class names; "
            "list its outputs, in order, in model.classes"
        )
        raise root.create_error(
            ["model", "classes" if model.classes else "weights"], message, code="class_mismatch"
        )
    if model.neck or model.head != "sfx-ce":
        raise root.create_error(
            ["model", "neck" if model.neck else "head"],
            "with `train: none` nothing would train this",
            code="untrained_part",
        )
    if model.projection == "joint" and "projection" in model.model_fields_set:
        raise root.create_error(
            ["model", "projection"], "with `train: none`, use none or {post_hoc: 0.05}", code="untrained_part"
        )


def resolve_library_backbone(variant: SweepVariant, data_image_size: int, precision: Precision) -> Backbone:
    """Returns the backbone that `variant` names. Only an untrained one takes `data_image_size` by default."""
    model, root = variant.sweep.model, variant.root
    if not model.backbone:
        raise root.create_error(
            ["model", "backbone"],
            "images need a backbone, such as small-cnn or resnet18",
            code="missing_backbone",
        )
    if not get_network_source(model.backbone).gives_backbones:
        raise root.create_error(
            ["model", "backbone"],
            "this kind of network needs a checkpoint's path in model.weights",
            code="needs_checkpoint",
        )
    with root.locate_errors("model", "backbone"):
        backbone_name = resolve_network_name(model.backbone)
    is_pretrained = bool(model.weights)
    with root.locate_errors("model", "weights"):
        pixels = get_default_preprocessing(backbone_name, model.image_size, is_pretrained, data_image_size)
    if model.preprocess:
        pixels = model.preprocess.apply_to(pixels)
    return Backbone(name=backbone_name, pretrained=is_pretrained, pixels=pixels, precision=precision)


def resolve_recipes(
    variant: SweepVariant, dataset: SweepDataset, architecture: Architecture
) -> tuple[Recipe, Recipe] | None:
    """Returns the recipes of the original and of the retrained model, or None with `train: none`.

    Args:
        variant: One combination of the sweep file's values.
        dataset: Its size determines the default epoch count.
        architecture: The result of `resolve_architecture`.
    """
    model, retrain = variant.sweep.model, variant.sweep.retrain
    if model.train is None:
        return None
    on_features = model.frozen or architecture.backbone is None
    initialization: InitializationKind = (
        "pretrained" if architecture.backbone and architecture.backbone.pretrained else "scratch"
    )
    if on_features:
        initialization = "frozen"
    retrain_overrides = retrain.train.model_dump(exclude_unset=True) if retrain and retrain.train else {}
    width, sample_count = architecture.neck or architecture.width, len(dataset.splits[0].rows)

    def complete_recipe(section: str, recipe: Recipe) -> Recipe:
        if on_features and recipe.augment != "none":
            raise variant.root.create_error(
                [section, "train", "augment"], "cached features cannot be augmented", code="needs_images"
            )
        return recipe.fill_defaults(model.head, width, initialization, sample_count)

    # Neither Muon nor a function shares an option with `model.train`.
    is_standalone = retrain_overrides.get("optimizer") == "muon" or retrain_overrides.get("use")
    with variant.root.locate_errors("retrain", "train"):
        retrain_recipe = Recipe(
            **{**({} if is_standalone else model.train.model_dump(exclude_unset=True)), **retrain_overrides}
        )
    return complete_recipe("model", model.train), complete_recipe("retrain", retrain_recipe)


def capture_training_functions(
    variant: SweepVariant, recipes: Sequence[Recipe]
) -> dict[str, TrainingFunctionCode]:
    """Captures and imports each function that `recipes`, the result of `resolve_recipes`, name."""
    sweep, root, functions = variant.sweep, variant.root, dict[str, TrainingFunctionCode]()
    for section, recipe in zip(("model", "retrain"), recipes, strict=False):
        if not recipe.use or recipe.use in functions:
            continue
        if sweep.model.neck or sweep.model.head != "sfx-ce":
            message = "a training function has its own loss, so the model takes no neck or head"
            raise root.create_error(
                ["model", "neck" if sweep.model.neck else "head"], message, code="untrained_part"
            )
        if (sweep.resources.train.workers or 1) > 1:
            message = "a training function runs on one worker"
            raise root.create_error(["resources", "train", "workers"], message, code="inapplicable_key")
        with root.locate_errors(section, "train", "use"):
            functions[recipe.use] = TrainingFunctionCode.capture(recipe.use, root.base_directory)
            with functions[recipe.use].load_function():
                pass
    return functions
