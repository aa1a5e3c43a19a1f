"""The sweep file in a report is independent of the working directory."""

from orchestration.config.loader import load_sweep
from orchestration.config.paths import to_dict_with_absolute_paths
from orchestration.config.variants import expand_variants
from orchestration.report.html.rerun import format_sweep_file
from tests.support.processes import write_sweep_file


def test_paths_are_made_absolute(tmp_path, monkeypatch):
    (directory := tmp_path / "sweeps").mkdir()
    (directory / "net").mkdir()
    monkeypatch.chdir(tmp_path)
    sweep = {
        "name": "no",
        "data": {"folder": "images"},
        "model": {"backbone": "hf:net"},
        "compare": {
            "data.exclude": ["a.csv", "s3://bucket/b.csv"],
            "model.backbone": ["hf:net", "hf:on/hub"],
        },
        "forget": [{"samples": "ids.csv"}, {"classes": ["3", "images"]}],
        "methods": ["pulse", "ga"],
    }
    source = load_sweep(write_sweep_file(directory / "sweep.yaml", sweep), ["data.folder=elsewhere"])
    portable = to_dict_with_absolute_paths(source.root, expand_variants(source))
    (tmp_path / "repeat.yaml").write_text(format_sweep_file({"repeat": {"sweep": portable}}))
    reloaded = load_sweep(tmp_path / "repeat.yaml").root.to_plain()
    assert (reloaded["name"], reloaded["data"]) == ("no", {"folder": str(tmp_path / "elsewhere")})
    assert reloaded["compare"] == {
        "data.exclude": [str(directory / "a.csv"), "s3://bucket/b.csv"],
        "model.backbone": [f"hf:{directory / 'net'}", "hf:on/hub"],
    }
    assert reloaded["forget"] == [{"samples": str(directory / "ids.csv")}, {"classes": ["3", "images"]}]
    assert list(reloaded["methods"]) == ["pulse", "ga"]
