import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unlearn_core import InputError
from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.ids.sample_lists import SampleList

KNOWN_IDS = ["cat/a.png", "cat/b, c.png", "dog/é.png"]


@pytest.fixture
def rows(tmp_path):
    def match_rows(text, encoding="utf-8"):
        (tmp_path / "ids.csv").write_bytes(text.encode(encoding))
        listing = SampleTable(
            None, np.arange(3), np.zeros(3), np.array(KNOWN_IDS), np.array(["u1", "u2", "u1"])
        )
        names, (sample_list,) = (
            SampleNameIndex("data", listing, None, None),
            SampleList.read_all([tmp_path / "ids.csv"]),
        )
        names.validate_all_matched(match := names.match_list(sample_list))
        return names.get_masks(sample_list.kind, match.matched)[0].nonzero()[0].tolist()

    return match_rows


@pytest.mark.parametrize(
    "text",
    [
        "id\ncat/a.png\ndog/é.png\n",
        "\ufeffID\r\ncat/a.png\r\n\r\ndog/é.png",
        "Deletion requests;\n;\nwhen;Id \n1,5;cat/a.png\n;\n2,5; dog/é.png \n",
        "sep=;\nid;why\ncat/a.png;a, b\ndog/é.png;\n",
        'why\tid\n"two\nlines"\tcat\\a.png\nx\ttrain/dog/e\u0301.png\n',
        "id\rdog/é.png\rcat/a.png\rcat/a.png\r",
        "Group\nu1\n",
        "group,country\nu1,ID\nu1,FR\n",
        "group,id\nu1,cat/a.png\nu1,dog/é.png\n",
    ],
)
def test_spreadsheet_forms_give_the_same_rows(rows, text):
    assert rows(text) == [0, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id\ncat/a.png\ncat/aa.png\n", r"ids.csv:3: unknown id 'cat/aa.png'; the nearest is 'cat/a.png'"),
        ("photo\ncat/a.png\n", "no column named id"),
        ("group\nu11\n", "unknown group 'u11'; the nearest is 'u1'"),
        ("id\n", "empty_forget_set"),
        ("group,id\nu2,cat/a.png\n", "ambiguous.*'cat/a.png' goes with 'u1', and not with 'u2'"),
        ("id,id\na,b\n", "repeated_column"),
        ("id,why\n,asked\n", "ids.csv:2: this row has no id"),
        ("id\ncat/b, c.png\n", "extra_cells"),
    ],
)
def test_invalid_list_is_rejected_with_cause(rows, text, cause):
    with pytest.raises(InputError, match=cause):
        rows(text)


def test_non_utf8_encoding_is_rejected(rows):
    with pytest.raises(InputError, match="not_utf8"):
        rows("id\ndog/é.png\n", "cp1252")


@given(
    st.lists(st.text('ab ,;|"0', min_size=1).map(str.strip).filter(bool), min_size=1, unique=True),
    st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, ids, separator):
    path = tmp_path_factory.mktemp("list") / "ids.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("note", "id"), *(("x", name) for name in ids)])
    assert list(SampleList.read(path).lines) == ids
