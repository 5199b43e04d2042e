import subprocess
import sys
import tarfile

import pytest

from tests.gpu import check, pack

pytestmark = [pytest.mark.checkout, pytest.mark.linux]


@pytest.mark.slow
def test_the_pack_is_small_enough_and_needs_no_network(tmp_path):
    archive = tmp_path / "pack.tar.gz"
    pack.pack(archive, "{}.{}".format(*sys.version_info))
    tree = sum((pack.ROOT / name).stat().st_size for name in pack.files_of(pack.ROOT))
    assert archive.stat().st_size + tree < 64 << 20

    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    root = tmp_path / "llamabind"
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--dry-run"]
    command += ["--ignore-installed", "--no-index", f"--find-links={root / 'build/wheels'}"]
    subprocess.run([*command, *check.TOOLS, *pack.requirements()], check=True)
    # Upstream's files are trimmed, and configuring finds each source that is missing.
    configure = ["cmake", "-S", root, "-B", tmp_path / "build", "-GNinja", "-DLLAMABIND_PEERS=ON"]
    subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
