"""The types of `manifest.json`, which describes a sweep's latest run and leads from rows to models."""

from typing import Any, Literal, NotRequired, TypedDict

from orchestration.results.schema.results import CellKeys, TableKeys

ModelPart = Literal["whole", "top"]
"""The part of a model that a method receives: the whole network, or the layers after the backbone."""
SerializedObject = dict[str, Any]
"""The stored form of an object whose own class checks it when it is read back."""


class IndexedCell(CellKeys):
    """What is needed, besides a row's setting, to find or repeat one method's runs."""

    part: ModelPart
    code: SerializedObject
    """Identifies the method's class and its source."""
    options: list[str]
    """The names of all the method's options, since a row omits those that are None."""
    workers: int
    exact: bool
    control: bool
    starts_clean: NotRequired[bool]
    """With `exact`, how the product builds the result. Earlier releases stored the method's own claims."""
    doubt: NotRequired[str | None]
    """What the second release stored in place of `weight_facts`."""
    weight_facts: NotRequired[SerializedObject]
    """The stored form of the result's `WeightFacts`."""
    public: NotRequired[str | None]
    """The key of the public weights that such a method starts from."""


class IndexedStep(TypedDict):
    """One step of a request, as the numbers of classes, sub-classes or training rows."""

    kind: Literal["classes", "subclasses", "samples"]
    items: list[int]
    harmful: NotRequired[bool]
    test_rows: NotRequired[list[int]]
    duplicates: NotRequired[list[int]]


class IndexedTable(TableKeys):
    """What is needed to export any run of one table."""

    architecture: SerializedObject
    classes: list[str]
    columns: dict[str, str]
    frozen_backbone: str | None
    """The key of the backbone's weights, if every model shares them."""
    seeds: list[int]
    public_weights: NotRequired[bool]
    """Whether the user's own checkpoint, or all of it that stays in the models, never saw the data."""
    weight_facts: NotRequired[SerializedObject]
    """The stored form of the retrained model's `WeightFacts`. Releases that checked none stored none."""
    on_features: NotRequired[bool]
    """Whether methods change only what follows the backbone."""
    sources: NotRequired[list[str]]
    """Phrases that name the user's own files, which a receipt lists among the copies that remain."""
    names: str | None
    """The key of the table's `NamesRecord`, if it has one."""
    request_names: list[str]
    requests: list[list[IndexedStep]]
    cells: list[IndexedCell]
    originals: dict[ModelPart, dict[str, list[Any]]]
    """For each part and seed, the stored form of the original's `ModelRef` and the key of its test split."""
    retrained: dict[str, list[str]]
    """For each `format_run_key`, the keys of the retrained model's weights after each step."""


class ExportIndex(TypedDict):
    """The part of a manifest that leads from a row of results to its models."""

    format: int
    tables: list[IndexedTable]
    code: dict[str, dict[str, SerializedObject]]
    """The user's own modules, by the digest of each set and then by name."""


class RerunConfig(TypedDict):
    """The configuration needed to run a sweep again from any working directory."""

    sweep: SerializedObject
    """The sweep file, after any overrides and with absolute paths."""
    code_folders: list[str]
    """Where the user's own modules were looked for, if the sweep has any."""


class Manifest(TypedDict):
    """The configuration, environment and export index of a sweep's latest run."""

    name: str
    precision: NotRequired[str]
    """It is absent until the workers' hardware is known."""
    sweep: SerializedObject
    """The sweep file, after any overrides."""
    repeat: NotRequired[RerunConfig]
    methods: NotRequired[dict[str, str]]
    """The first line of each method's docstring, by its label."""
    resolved: list[SerializedObject]
    """Each combination of `compare`, with its defaults and recipes."""
    data: list[str]
    """The ids of the versions of data that it used."""
    hardware: str
    versions: dict[str, str]
    export: ExportIndex


class ExclusionNames(TypedDict):
    """What `data.exclude` named. Each list of names is the stored form of a `DeletionList`."""

    matched: SerializedObject
    carried: SerializedObject
    """The unmatched entries of an earlier model's `deleted.csv`. It is `{}` only for any other list."""
    unmatched: int
    copies: NotRequired[list[str]]
    """In earlier releases, the ids of training rows that stayed, although identical to an excluded row."""
    test_copies: NotRequired[int]


class RowOwners(TypedDict):
    """The id and the group of each row of one part of the data."""

    ids: list[str | None]
    groups: list[str | None]


class NamesRecord(TypedDict, total=False):
    """The ids that exports need. Ids are data, so they are kept in a record and not in the manifest."""

    exclusion: ExclusionNames
    excluded: SerializedObject
    """What the first release wrote in place of `exclusion`: the entries, matched or not."""
    requests: dict[str, list[SerializedObject]]
    """For each scenario of samples, the `DeletionList` of each step."""
    trained_rows: dict[str, list[dict[str, int]]]
    """For each such scenario and step, how many training rows each name has."""
    copies: dict[str, list[list[str]]]
    """In earlier releases, for each such scenario and step, the ids of identical rows that were retained."""
    duplicate_ids: dict[str, dict[str, list[list[str]]]]
    """For each scenario, request index and step, the ids of the duplicates that were removed with it."""
    manifests: dict[str, str]
    """`encode_digests` of `build_manifest`, for `train` and `test`. Earlier releases compared no content."""
    excluded_digests: str
    content_ledger: str
    """If the original is a model folder, its `ContentLedger` in Base64."""
    is_held_out_unseen: bool
    train: RowOwners
    test: RowOwners
    """The owners of rows are kept only for a ridge head, whose ledger needs them."""
    test_is_own: bool
    """Whether the sweep set the test part aside itself, from data that marks none."""
    card: SerializedObject
    """If the original is a model folder, its card, whose deletions an export carries on."""
    origin: dict[str, Any]
    """The fields of a card that say in which form the user's own model came, so that an export has it."""
    row_numbers_of: str | None
    """If the ids are row numbers, the fingerprint of the file whose rows they number."""
