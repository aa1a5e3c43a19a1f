"""The ledger finds a row's copies under any label, with work that does not grow with the class count."""

from dataclasses import replace

import pytest
import torch

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.model_directory.ridge_ledger import RidgeLedger, RowIdentifiers

FEATURES = torch.tensor([[1.0, 2.0], [3.0, 4.0], [1.0, 2.0]])
ROWS = DatasetView.from_array(FEATURES, torch.tensor([0, 1, 4]))


def create_ledger():
    return RidgeLedger.from_datasets([ROWS], [RowIdentifiers(name, None) for name in "abc"], [])


@pytest.mark.parametrize("has_feature_keys", [True, False])
def test_copies_are_found_under_any_label(has_feature_keys):
    ledger = replace(create_ledger(), has_feature_keys=has_feature_keys)
    restored = RidgeLedger.from_state_dict(ledger.table, ledger.to_state_dict())
    first, second, third = ledger.hash_contents(ROWS)
    queries = DatasetView.from_array(torch.cat([FEATURES[:2], torch.zeros(1, 2)]), torch.tensor([2, 2, 2]))
    assert restored.has_feature_keys == has_feature_keys
    assert list(map(set, restored.find_contents_by_features(queries, 5))) == [{first, third}, {second}, set()]


def test_lookup_does_not_enumerate_the_labels():
    ledger = create_ledger()
    first, _, third = ledger.hash_contents(ROWS)
    assert set(next(ledger.find_contents_by_features(ROWS, class_count=1))) == {first, third}
