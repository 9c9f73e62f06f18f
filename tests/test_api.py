import doctest
import importlib.util

import pytest

import mmjax
from tests.helpers import ROOT

spec = importlib.util.spec_from_file_location("make_api", ROOT / "docs/make_api.py")
make_api = importlib.util.module_from_spec(spec)
spec.loader.exec_module(make_api)

PUBLIC = make_api.public_objects()


@pytest.fixture(scope="module")
def predefined():
    names = {}
    exec(make_api.SETUP, names)
    return names


def test_the_page_is_up_to_date():
    assert make_api.PAGE.read_text() == make_api.page(), "Run python docs/make_api.py."


def test_the_page_has_exactly_the_public_names():
    inner = {f"swf.{name}" for name in mmjax.swf.__all__}
    assert set(PUBLIC) == set(mmjax.__all__) - {"swf"} | inner


def test_a_public_name_in_no_group_is_an_error(monkeypatch):
    monkeypatch.delitem(make_api.GROUPS, "Errors")
    with pytest.raises(ValueError, match="UserError"):
        make_api.page()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_result_and_example(name):
    documented = PUBLIC[name]
    sections = dict(make_api.sections(documented))
    assert ">>>" in sections.get("example", "")
    if documented.is_function:
        described = [each.name.lstrip("*") for each in sections.get("parameters", [])]
        assert sorted(described) == sorted(each.name for each in documented.parameters)
        assert "returns" in sections or str(documented.returns) == "None"


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, predefined, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, failures = doctest.DocTestRunner(verbose=False), []
    for each in [PUBLIC[name], *make_api.documented_members(PUBLIC[name]).values()]:
        text = each.docstring.value if each.docstring else ""
        examples = doctest.DocTestParser().get_doctest(text, predefined, each.path, None, 0)
        runner.run(examples, out=failures.append)
    assert not failures, "".join(failures)
