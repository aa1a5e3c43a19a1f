"""The stored form of `WeightFacts`."""

from orchestration.results.migrations import infer_weight_facts
from orchestration.results.schema.manifest import IndexedCell, IndexedTable, SerializedObject
from unlearn_core.pipeline.guarantee import WeightFacts


def dump_weight_facts(facts: WeightFacts) -> SerializedObject:
    return {
        "construction": facts.construction,
        "exposure": facts.exposure,
        "unaccounted_tensors": list(facts.unaccounted_tensors),
        "trusted": list(facts.trusted),
        "contradictions": list(facts.contradictions),
    }


def load_weight_facts(table: IndexedTable, cell: IndexedCell | None) -> WeightFacts:
    """Returns the facts about a method's `cell`, or with None about the table's retrained model."""
    if stored := (cell or table).get("weight_facts"):
        return WeightFacts(
            construction=stored["construction"],
            exposure=stored["exposure"],
            unaccounted_tensors=stored["unaccounted_tensors"],
            trusted=stored["trusted"],
            contradictions=stored["contradictions"],
        )
    return infer_weight_facts(table, cell)
