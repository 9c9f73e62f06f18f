"""Optional dependencies, and the extras that install them."""

from importlib.util import find_spec

from mmjax.errors import UserError

_PACKAGES = {"torch": ["torch"], "diffusers": ["torch", "diffusers"]}


def missing_packages(extra: str) -> list[str]:
    return [package for package in _PACKAGES[extra] if find_spec(package) is None]


def require_extra(extra: str, user: str) -> None:
    if missing := missing_packages(extra):
        raise UserError(
            f"{user} needs {' and '.join(missing)}. "
            f"Install mmjax's {extra} extra, with pip install 'mmjax[{extra}]'."
        )
