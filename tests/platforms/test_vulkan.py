"""On the first Vulkan device, which is lavapipe (mesa-vulkan-drivers) where there is no GPU."""

import pytest

from tests.gpu.test_device import FORKING
from tests.platforms.installed import GREEDY, Installed, wheel_of
from tests.support import tiny_path

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
FIRST = {"GGML_VK_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("vulkan"), wheel_of("vulkan"))


def test_the_same_tokens_as_the_cpu(installed, quick):
    code = (
        GREEDY
        + """
    layers, text = greedy("vulkan")
    assert layers == ("vulkan:0",) * 30, layers
    print(text == greedy("cpu")[1], text)
    """
    )
    assert installed.run(code, quick.path, **FIRST).startswith("True  Paris")


def test_placement(installed):
    code = """
        print(lb.Model(sys.argv[1]).layer_devices, lb.Model(sys.argv[1], gpu_layers=2).layer_devices)
        whole, split = lb.estimate(sys.argv[1]), lb.estimate(sys.argv[1], gpu_layers=2)
        assert whole.devices["vulkan:0"].weights > split.devices["vulkan:0"].weights > 0
        model = lb.Model(sys.argv[1], cpu_experts=True)
        model.context().decode([1, 2])
        if not os.fork():
            try:
                model.context()
            except lb.ForkError:
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
    """
    layers = installed.run(code, tiny_path("llama", "moe"), **FIRST)
    assert layers == "('vulkan:0', 'vulkan:0') ('cpu', 'vulkan:0')"


def test_no_device_is_explained_and_warned_of_once(installed):
    code = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [lb.Model(sys.argv[1]).device for _ in range(2)] == ["cpu", "cpu"]
        assert len(caught) == 1
        try:
            lb.Model(sys.argv[1], device="vulkan")
        except lb.BackendError as error:
            print(error)
    """
    assert "driver is installed" in installed.run(
        code, tiny_path("llama"), VK_ICD_FILENAMES="absent.json"
    )


def test_a_cache_type_that_vulkan_lacks(installed):
    code = """
        try:
            lb.Model(sys.argv[1], device="vulkan").context(kv_type="f8_e4m3")
        except lb.InvalidInputError as error:
            print(error)
    """
    assert "vulkan:0 lacks kv_type='f8_e4m3'" in installed.run(code, tiny_path("llama"), **FIRST)


def test_the_driver_starts_late_and_is_refused_after_a_fork(installed):
    env = FIRST | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    printed = installed.run(FORKING, tiny_path("llama"), '{"device": "vulkan"}', **env)
    assert printed.split() == ["ran", "refused", "ran", "refused"]
