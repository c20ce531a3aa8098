import pytest
from packaging.tags import parse_tag
from packaging.utils import parse_wheel_filename

from gpuenv.model.links import WheelName


@pytest.mark.parametrize(
    "filename",
    [
        "torch-2.10.0-2-cp312-cp312-manylinux_2_28_x86_64.whl",
        "Flash_Attn-2.8.3+cu12torch2.6-10a-cp310-cp310-linux_x86_64.whl",
        "zope.interface-1.0-py2.py3-none-any.whl",
    ],
)
def test_agrees_with_packaging(filename):
    project, version, build, tags = parse_wheel_filename(filename)
    name = WheelName.parse(filename)
    assert (name.project, name.version, parse_tag(name.tags)) == (project, str(version), tags)
    assert name.build_number == (build[0] if build else -1)


@pytest.mark.parametrize("filename", ["", "torch.whl", "a-1-py3-none-any.zip", "a-b-1-2-py3-none-any.whl"])
def test_other_names_are_refused(filename):
    with pytest.raises(ValueError, match="not a wheel"):
        WheelName.parse(filename)
