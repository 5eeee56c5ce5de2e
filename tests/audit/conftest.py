import pytest

from fuzzkern.audit.auditor import Options
from fuzzkern.audit.batch import audit_all
from fuzzkern.audit.files import Pair
from fuzzkern.audit.pair_executor import preloaded
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.zygotes import start_zygote


@pytest.fixture(scope="session")
def on_cpu(zygote):
    return preloaded(zygote)


@pytest.fixture(scope="session")
def on_gpu():
    with start_zygote("cuda") as zygote:
        yield preloaded(zygote)


@pytest.fixture
def workdir(tmp_path):
    with (made := Workdir(tmp_path / "work dir")).locked():
        yield made


@pytest.fixture
def audit(request, workdir, monkeypatch):
    """The core cases alone, however long they take on a busy machine."""
    monkeypatch.setattr("fuzzkern.audit.auditor._LEAST_CORE_SECONDS", 600)
    start = request.getfixturevalue("on_gpu" if "gpu" in request.keywords else "on_cpu")

    def run(reference, candidate, **options):
        chosen = Options(**{"seconds": 1e-3} | options)
        return audit_all([Pair("pair", reference, candidate)], start, chosen, workdir)[0]

    return run
