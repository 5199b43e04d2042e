#!/bin/bash
# Cross-compile a portable aarch64 build, and test it under qemu. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/tools.sh

need_packages g++-aarch64-linux-gnu qemu-user
./build_lib.sh arm

home=$PWD/build/qemu
[ -f "$home/python/bin/python3.11" ] || conda_create "$home/python" --platform linux-aarch64 python=3.11 --no-pyc
install_foreign arm "$home/python/lib/python3.11/site-packages" --platform=manylinux{2014,_2_{17..35}}_aarch64
copy_tests "$home/checkout"

# Python takes this script for itself, so its subprocesses are emulated too.
python=$home/python/bin/emulated
cat >"$python" <<END
#!/bin/sh
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "\$0" "$home/python/bin/python3.11" "\$@"
END
chmod +x "$python"

cd "$home/checkout"
for cpu in cortex-a53 neoverse-n1 a64fx max; do
    echo "$cpu: $(QEMU_CPU=$cpu "$python" -m llamabind doctor | grep variant)"
    QEMU_CPU=$cpu "$python" tests/platforms/smoke.py
done
(($#)) || set -- tests/core/test_state.py tests/engine/cache/test_prefix_cache.py
QEMU_CPU=neoverse-n1 "$python" -m pytest --tiny-only "$@"
