"""Run by `nox -s verl`."""

import pytest
import trainer_support as support


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    support.save_tiny_model(folder / "model", classes=support.CLASSES)
    support.save_tiny_model(folder / "reference", classes=support.CLASSES, hidden_size=48)
    return folder


def train(folder, name, *launcher, backend):
    return support.run([*launcher, "python", str(support.HERE / "verl_job.py"), backend], folder, name)


@pytest.fixture(scope="module")
def stock(folder):
    """verl's Triton kernel needs a GPU, so both of its switches are held to its torch head."""
    return train(folder, "stock", backend="torch").ranks[0][0]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_actor_and_the_reference_get_our_head(folder, stock, backend):
    fused = train(folder, backend, "hp-fuse", backend=backend)
    support.assert_same_logs(stock, fused.ranks[0][0], "actor/pg_loss", "actor/entropy_loss", "kl_loss")
    support.assert_head_is_ours(stock, fused.ranks[0][0], calls=3)
    support.assert_fused(fused.ranks[0][0], passes=3, losses=0)
    assert f"verl's {backend} head is replaced".lower() in fused.reported.lower()
