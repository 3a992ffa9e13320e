"""An install must never ask pip for a shader compiler that has no wheel."""

import runpy
from pathlib import Path

import pytest
from packaging import tags

PROVIDER = runpy.run_path(str(Path(__file__).parents[3] / "third_party" / "vulkan_requirements.py"))


def required_packages():
    return [line.partition("==")[0] for line in PROVIDER["get_requires_for_dynamic_metadata"]({})]


@pytest.mark.parametrize(
    ("best_tag", "compiler"),
    [
        ("cp312-cp312-manylinux_2_34_x86_64", ["slangpy"]),
        ("cp310-cp310-manylinux_2_34_aarch64", ["slangpy"]),
        ("cp312-cp312-manylinux_2_28_x86_64", []),
        ("cp312-cp312-musllinux_1_2_x86_64", []),
        ("cp314-cp314t-manylinux_2_34_x86_64", []),
        ("cp315-cp315-manylinux_2_34_x86_64", []),
    ],
)
def test_the_shader_compiler_is_required_only_where_it_has_a_wheel(monkeypatch, best_tag, compiler):
    monkeypatch.delenv("CASCADEKV_VULKAN", raising=False)
    monkeypatch.setattr(tags, "sys_tags", lambda: tags.parse_tag(best_tag))
    assert required_packages() == ["vulkan-object", *compiler]


def test_a_build_without_vulkan_requires_neither(monkeypatch):
    monkeypatch.setenv("CASCADEKV_VULKAN", "OFF")
    assert required_packages() == []
