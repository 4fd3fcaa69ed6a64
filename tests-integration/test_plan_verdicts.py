"""A file gets the same verdict from the census as from `hp_modules.load_plan`."""

import pytest
from census_support import SMALL_MODELS

import hp_modules
from hp_census import CensusError, census
from hp_census._inputs.files import read_mapping

HEAD = "model: {pretrained_model_name_or_path: llama}  # écrit à la main\n"
PLAN = "plan_overrides: [{match: model.norm, replace_module: {_target_: hp_modules.RMSNorm}}]\n"
OPTIONS = {"set": {**SMALL_MODELS["llama"], "num_hidden_layers": 1}, "seq_len": 4, "device": "cpu"}


def values(count):
    """With the document, two keys and `plan_overrides`' list, a file of this many values."""
    copies, rest = divmod(count - 5 - 100, 100)
    return f"plan_overrides: []\na: [&a [{'0,' * 99}], {'*a,' * copies} {'0,' * rest}]"


def nested_by_aliases(levels):
    return "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(levels))


ACCEPTED = {
    **{name: (HEAD + PLAN).encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "crlf": (HEAD + PLAN).replace("\n", "\r\n"),
    "ctrl-z": PLAN + "\x1a",
    "document markers": f"---\n{PLAN}...\n",
    "merges": "a: &a {x: 1}\nb: {<<: *a, <<: *a, x: 2}",
    "equal items of a list": "a: [x, 1, x, 2]",
    "equal values": "a: {x: v, y: v}",
    "most values": values(200_000),
    "most levels": "a: " + "[" * 63 + "]" * 63,
    "deep by aliases": nested_by_aliases(100),
    "most bytes": "a: 1\n#".ljust(8 << 20),
}
REFUSED = {
    "key twice": PLAN + PLAN,
    "key twice, once quoted": "a: {x: 1, 'x': 2}",
    "key twice after a list": "a: {x: [1], y: {}, x: 2}",
    "too many values": values(200_001),
    "too many levels": "a: " + "[" * 64 + "]" * 64,
    "too many bytes": "a: 1\n#".ljust((8 << 20) + 1),
    "endless alias": "a: &a [*a]",
    "unknown alias": "a: *b",
    "python tag": "a: !!python/name:os.getcwd",
    "wrong bool": "a: !!bool maybe",
    "wrong time": "a: !!timestamp soon",
    "wrong date": "a: 2026-13-45",
    "list as a key": "[a]: 1",
    "tab": "a:\n\tb: 1",
    "two documents": f"{PLAN}---\n{PLAN}",
    "binary": bytes(range(256)),
    "empty": "",
    "list": "- a",
}


def refusal(error, function, *args, **kwargs):
    """The message of the error, or None."""
    try:
        function(*args, **kwargs)
    except error as raised:
        return " ".join(str(raised).split())
    return None


@pytest.mark.parametrize("name", [*ACCEPTED, *REFUSED])
def test_both_yaml_readers_take_the_same_files(name, tmp_path):
    content, path = (ACCEPTED | REFUSED)[name], tmp_path / "train.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    verdicts = refusal(CensusError, read_mapping, path), refusal(ValueError, hp_modules.load_plan, path)
    assert [verdict is None for verdict in verdicts] == [name in ACCEPTED] * 2, verdicts


@pytest.mark.parametrize("as_flag", [False, True], ids=["train.yaml", "--plan"])
@pytest.mark.parametrize(
    ("plan", "accepted"),
    [
        (PLAN, True),
        ("", True),
        ("plan_overrides:", True),
        ("plan_overrides: []", True),
        ("plan_overrides: {}", False),
        ("plan_overrides: false", False),
        (PLAN.replace("plan_overrides", "Plan_Overrides"), False),
        (PLAN.replace("plan_overrides", "plan_override"), False),
        (PLAN.replace("match", "matches"), False),
    ],
)
def test_the_census_passes_on_the_verdict_of_load_plan(plan, accepted, as_flag, tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text(HEAD + plan, encoding="utf-8")
    theirs = refusal(ValueError, hp_modules.load_plan, path)
    ours = refusal(CensusError, census, "llama" if as_flag else path, plan=path if as_flag else None, **OPTIONS)
    assert (theirs is None, ours is None) == (accepted, accepted)
    assert accepted or ours.endswith(theirs)


def test_a_plan_in_json_is_judged_by_load_plan_too(tmp_path):
    (tmp_path / "plan.json").write_text('{"plan_overrides": [], "plan_overrides": []}')
    with pytest.raises(CensusError, match="given twice"):
        census("llama", plan=tmp_path / "plan.json", **OPTIONS)


@pytest.mark.parametrize(("target", "advised"), [("mine.Norm", True), ("hp_modules.allow_imports", False)])
def test_only_a_forbidden_import_gets_the_advice_to_pass_the_module(target, advised, tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN.replace("hp_modules.RMSNorm", target))
    message = refusal(CensusError, census, "llama", plan=tmp_path / "plan.yaml", **OPTIONS)
    assert ("give hp_census.census the module" in message) == advised
