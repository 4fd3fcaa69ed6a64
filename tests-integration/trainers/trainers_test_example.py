"""Run by `nox -s context-parallel`: the script that the census writes for our example, on two CPU ranks."""

from written_jobs import assert_launches_as_priced


def test_the_best_layout_peaks_as_the_search_said(tmp_path):
    (tmp_path / "rows.txt").write_text("".join(f"Row {number} holds {number**3}. " for number in range(400)))
    data, variables = "rows.txt --steps 5", {"PROBE_LOOP": "5"}
    report = assert_launches_as_priced(tmp_path, "torchrun", "job.sh", data, "", variables, search=True, memory="16MiB")
    assert report.settings["fsdp"] == 2
