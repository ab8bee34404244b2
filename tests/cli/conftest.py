import pytest
from support.tiny_runs import m2a, reviews, save_backbone, train_arguments


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for seed, (name, rows) in enumerate({"train": 400, "small": 40, "test": 60}.items()):
        reviews(rows, seed=seed).to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def run(backbone, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    assert m2a(*train_arguments(data / "train.csv", backbone, folder, "--epochs", 3)) == 0
    return folder
