"""Estimates the disk usage of a sweep's data on one node."""

from orchestration.planning.cells import TablePlan
from orchestration.planning.data.sweep_dataset import estimate_decoded_image_bytes, get_decode_preprocessing
from orchestration.planning.plan import Plan


def estimate_node_disk_bytes(plan: Plan) -> int:
    """Returns the size of the decoded images and features of `plan`, all of which a node may need.

    Training reads them in random order, so a node that cannot cache them all downloads them repeatedly.
    """
    byte_counts: dict[object, int] = {}
    for table in plan.tables:
        models = table.models
        dataset, architecture = models.dataset, models.architecture
        shard_digests, backbone = tuple(models.shard_digests), architecture.backbone
        row_count = len(dataset.catalog.train) + len(dataset.catalog.test)
        if backbone and backbone.pixels and _is_reading_images(table):
            byte_counts[shard_digests, get_decode_preprocessing(dataset, backbone.pixels)] = (
                row_count * estimate_decoded_image_bytes(dataset, backbone.pixels)
            )
        if dataset.catalog.width:
            byte_counts[shard_digests, None] = row_count * 4 * dataset.catalog.width
        for seed in models.sweep.seeds if backbone else ():
            model_ref, _ = models.plan_original(seed, top_only=True)
            byte_counts[model_ref.data.train] = row_count * 2 * architecture.width
    return sum(byte_counts.values())


def _is_reading_images(table: TablePlan) -> bool:
    models = table.models
    changes_backbone = any(cell.space and cell.space.kind.changes_backbone for cell in table.cells)
    return not models.on_features and bool(
        models.recipes or changes_backbone or models.sweep.audits.on_models
    )
