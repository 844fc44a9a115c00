"""Released chat templates. The trl package ships them; it is installed without its dependencies, and never imported."""

import shutil
from importlib import metadata
from pathlib import Path

from standins import TOY


def released_template(name: str) -> str:
    """Returns the text of a template, such as `glm5_3_flash` or `qwen3_5_think`."""
    return Path(str(metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))).read_text("utf-8")


def released_names(*families: str) -> list[str]:
    """Lists the templates whose names begin with one of `families`, without trl's own variants for training."""
    folder = Path(str(metadata.distribution("trl").locate_file("trl/chat_templates")))
    names = (path.stem for path in folder.glob("*.jinja"))
    return sorted(name for name in names if name.startswith(families) and not name.endswith("_training"))


def toy_with_template(name: str, out: Path) -> Path:
    """Copies the toy and gives it a released template. It has not learnt that, so its output must be scripted."""
    shutil.copytree(TOY, out, dirs_exist_ok=True)
    (out / "chat_template.jinja").write_text(released_template(name), "utf-8")
    return out
