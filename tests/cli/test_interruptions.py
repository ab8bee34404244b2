"""A kill, a failed write or another command leaves the old result or the new one, whole."""

import copy
import functools
import json
import re
import resource
import shutil
import threading

import pytest
from support.file_operations import failing, kills, restore, snapshot
from support.tiny_runs import m2a, reviews, save_backbone, train_arguments

from m2a import cli
from m2a.data.writing import locked, read_whole, replacing_files
from m2a.runs import run as run_module
from m2a.runs.folder import claimed
from m2a.runs.metrics import SCORES
from m2a.runs.run import Run
from m2a.runs.settings import Machine
from m2a.training import M2ATrainer

OWN = {"notes.txt": b"mine", "tokenizer/notes.txt": b"mine too", "out.csv": b"old\n"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """These tests run some hundreds of commands, so what is slow and changes no file is left out or done once."""
    monkeypatch.setattr("m2a.runs.run.score", lambda *_: dict.fromkeys(SCORES) | {"rows": 1})
    monkeypatch.setattr("m2a.runs.fit.dev_results", lambda *_: {})
    monkeypatch.setattr("m2a.cli.summary.training_summary", lambda *_, **__: "")
    monkeypatch.setattr("gc.collect", lambda *_: 0)
    backbones = functools.cache(run_module.load_classifier)

    def copied(*arguments):
        classifier = copy.deepcopy(backbones(*arguments))
        for parameter, first in zip(classifier.parameters(), backbones(*arguments).parameters(), strict=True):
            vars(parameter).update(vars(first))  # transformers' marks on what it has loaded.
        return classifier

    monkeypatch.setattr(run_module, "load_classifier", copied)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("m2a.cli._parser", functools.cache(cli._parser))
    monkeypatch.setattr(run_module, "draw_run", lambda report, path: path.write_text(str(report["rows"])))


@pytest.fixture
def old(run, request, tmp_path):
    """What the command will replace."""
    if "name" not in request.fixturenames or request.getfixturevalue("name") != "export":
        return snapshot(run) | OWN
    assert m2a("export", run, "--general", "--out", tmp_path / "general") == 0
    return snapshot(tmp_path / "general") | {"tokenizer": None} | OWN


@pytest.fixture(scope="module")
def writer(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    flags = ["--task", "lm", "--model", save_backbone(folder / "gpt2", "gpt2"), "--epochs", 0.1, "--no-speed-up"]
    assert m2a("train", data / "small.csv", *flags, "--out", folder / "run") == 0
    return folder / "run"


@pytest.fixture
def commands(run, writer, backbone, tmp_path):
    """Each takes a folder that holds a run, or an export, and changes it."""
    table, new = tmp_path / "table.csv", tmp_path / "new.csv"
    reviews(17).to_csv(table, index=False)
    reviews(2, users=["new"]).to_csv(new, index=False)
    quiet = ("--no-progress", "--precision", "fp32")

    def train(folder, how="--overwrite"):
        return m2a(*train_arguments(table, backbone, folder, "--epochs", 1, "--dev", new, "--no-progress", how))

    return {
        "train": train,
        "adapt": lambda folder: m2a("adapt", folder, new, "--out", folder, "--overwrite", *quiet),
        "remove": lambda folder: m2a("remove", folder, "user", "7", "--out", folder, "--overwrite"),
        "export": lambda folder: m2a("export", run, "--id", "user=7", "--out", folder, "--overwrite"),
        "predict": lambda folder: m2a("predict", run, new, "--out", folder / "out.csv", *quiet),
        "generate": lambda folder: m2a("generate", writer, new, "--max-new-tokens", 1, "--out", folder / "out.csv"),
    }


def result(folder):
    """Return the files as a reader finds them, without what differs between two equal runs."""
    found = {}
    for name, content in read_whole(folder, "run.json", lambda: snapshot(folder)).items():
        if content is not None and not name.startswith((".", "m2a-checkpoints")):
            if name.endswith(".safetensors"):  # Its metadata is in no fixed order.
                content = content[8 + int.from_bytes(content[:8], "little") :]
            content = re.sub(rb'weights-\w+|"seconds": .*|"backend": .*', b"", content)
            found.setdefault(re.sub(r"weights-\w+", "weights", name), []).append(content)
    return found


def leftovers(folder):
    """A lock's file stays only if deleting it is what failed."""
    return [path for path in folder.rglob("*") if re.search("^[.]|partial", path.name) and "lock" not in path.name]


@pytest.mark.parametrize(
    "name", ["train", pytest.param("adapt", marks=pytest.mark.exhaustive), "remove", "export", "predict", "generate"]
)
def test_a_kill_or_a_failed_write_at_each_operation(name, commands, old, tmp_path, capsys):
    command, folder = commands[name], restore(old, tmp_path / "unbroken")
    before = result(folder)
    operations, states = kills(folder, lambda: command(folder))
    after = result(folder)
    assert before != after and not list(folder.rglob(".*")) and not (folder / "m2a-checkpoints").exists()
    replaced = "out.csv" if name in ("predict", "generate") else None
    assert all(after[file] == [content] for file, content in OWN.items() if file != replaced)

    outcomes, resumed = [], []
    for number, state in enumerate(states):
        folder = restore(state, tmp_path / f"killed-{number}")
        outcomes.append([before, after].index(result(folder)))
        # Nothing reads a draft, or a checkpoint without its state, so states that differ only there go on alike.
        files = snapshot(folder)
        unread = [f"{k}/" for k in files if re.search(r"draft$|t-\d+$", k) and f"{k}/trainer_state.json" not in files]
        if (rest := {k: v for k, v in files.items() if not k.startswith(tuple(unread))}) in resumed:
            continue
        resumed.append(rest)
        if name == "train" and (folder / "m2a-checkpoints").exists():
            assert not outcomes[-1] and command(folder, "--resume") == 0
        elif name == "train":
            assert command(folder, "--resume") == 1 and "holds a finished run" in capsys.readouterr().err
        if result(folder) == before:
            assert command(folder) == 0
        assert result(folder) == after and not leftovers(folder)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}

    statuses = set()
    for number in range(operations):
        folder = restore(old, tmp_path / f"failed-{number}")
        capsys.readouterr()
        with failing(folder, number):
            status = command(folder)
        statuses.add(status)
        errors = capsys.readouterr().err
        if status:
            assert str(folder) in errors and "No space left" in errors and "M2A_DEBUG" not in errors
        assert result(folder) == (before if "cannot write" in errors else after)
        assert not leftovers(folder)
    assert 1 in statuses


@pytest.mark.parametrize("name", ["train", "adapt", "remove", "export", "predict"])
def test_a_write_that_fails_in_native_code(name, commands, old, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in {"predict": (50,), "export": (1000,)}.get(name, (1000, 8000)):  # The tokenizer, or the weights.
        folder = restore(old, tmp_path / str(size))
        before = result(folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            status = commands[name](folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 1 and f"cannot write {folder}" in capsys.readouterr().err
        assert result(folder) == before and not leftovers(folder) and not list(folder.rglob("checkpoint-*"))


def in_another_thread(function):
    """A lock belongs to a thread, and the system treats another thread's as another process's."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_while_one_command_writes_a_folder_others_may_only_read_it(commands, old, data, tmp_path, monkeypatch, capsys):
    folder, statuses, train = restore(old, tmp_path / "run"), [], M2ATrainer.train
    others = [
        lambda: commands["train"](folder),
        lambda: commands["adapt"](folder),
        lambda: commands["remove"](folder),
        lambda: m2a("transfer", f"a={data}/small.csv", f"b={data}/small.csv", "--out", folder, "--overwrite"),
        lambda: m2a("transfer", f"run={data}/small.csv", "--method", "single", "--label", "stars", *into_parent),
        lambda: m2a("evaluate", folder, data / "small.csv"),
    ]
    into_parent = ("--out", tmp_path, "--overwrite", "--model", tmp_path)

    def meanwhile(self, **kwargs):
        statuses.extend(map(in_another_thread, others))
        return train(self, **kwargs)

    monkeypatch.setattr("m2a.data.writing._PATIENCE", 0)
    monkeypatch.setattr(M2ATrainer, "train", meanwhile)
    assert commands["train"](folder) == 0
    assert statuses == [1, 1, 1, 1, 1, 0]
    assert capsys.readouterr().err.count(f"another command is writing {folder}") == 5


def test_of_torchruns_processes_only_the_first_locks_and_writes(commands, old, tmp_path, monkeypatch):
    folder = restore(old, tmp_path / "run")
    before = result(folder)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with locked(folder):
        assert in_another_thread(lambda: commands["remove"](folder)) == 0
    assert result(folder) == before


def test_a_reader_during_a_write_gets_one_run(run, commands, old, tmp_path, monkeypatch):
    folder, load = restore(old, tmp_path / "run"), run_module.load_classifier

    def replaced_meanwhile(*arguments):
        monkeypatch.setattr(run_module, "load_classifier", load)
        assert commands["train"](folder) == 0
        return load(*arguments)

    monkeypatch.setattr(run_module, "load_classifier", replaced_meanwhile)
    assert json.loads((folder / "run.json").read_text())["settings"]["epochs"] == 3
    assert Run.load(folder, Machine()).settings.epochs == 1


def test_a_failed_transfer_leaves_every_old_run(backbone, data, tmp_path, monkeypatch, capsys):
    folder, tasks = tmp_path / "out", [f"{name}={data}/small.csv" for name in "ab"]
    flags = ["--label", "stars", "--method", "multi-task", "--shared-epochs", 0.3, "--precision", "fp32"]
    arguments = ["transfer", *tasks, *flags, "--model", backbone, "--out", folder, "--overwrite"]
    assert m2a(*arguments, "--task-attribute") == 0
    (folder / "shared/notes.txt").write_text("mine")
    before = snapshot(folder)
    with monkeypatch.context() as patch:
        patch.setattr("m2a.transfer.stages.write_json", lambda path, _: (path / "no folder").write_text(""))
        assert m2a(*arguments, "--seed", 1) == 1
    assert f"cannot write {folder}" in capsys.readouterr().err and snapshot(folder) == before
    assert m2a(*arguments) == 0
    assert snapshot(folder / "shared") == {"notes.txt": b"mine"}


def test_a_refused_command_leaves_no_folder_and_a_killed_one_leaves_it_free(tmp_path):
    with pytest.raises(KeyError), claimed(tmp_path / "a/b", overwrite=False):
        raise KeyError
    assert not list(tmp_path.iterdir())
    with claimed(restore({".m2a-lock": b"", ".m2a-draft": None}, tmp_path / "killed"), overwrite=False):
        pass


def test_moving_files_in_never_leaves_the_folder(run, tmp_path):
    outside = restore({"tokenizer.json": b"theirs"}, tmp_path / "outside")
    files = {".m2a-new": None, ".m2a-new/link": None, ".m2a-new/link/tokenizer.json": b"", ".m2a-new/...m2a-gone": b""}
    folder = restore(files, tmp_path / "odd")
    (folder / "link").symlink_to(outside)
    assert read_whole(folder, "run.json", lambda: snapshot(outside)) == {"tokenizer.json": b"theirs"}
    shutil.copytree(run, folder / "run.json")
    with pytest.raises(ValueError, match="is in the way"), replacing_files(folder) as draft:
        (draft / "run.json").touch()
