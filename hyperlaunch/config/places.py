"""Where recipes and the files of config groups are found, and what a relative path means."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hyperlaunch.config.values import shown
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.machine.folders import refuse_url

SUFFIXES = (".yaml", ".yml")
_OTHER_WAYS = {
    "model": " For a Hugging Face model, use model.pretrained.",
    "data": " For your own files, use data.path.",
}


def shipped(name: str) -> Path:
    """The `configs` or `recipes` folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / f"_{name}" if (package / f"_{name}").is_dir() else package.parent / name


def absolute(text: str, folder: Path) -> str:
    """The one rule for paths: relative to `folder`, the place where the path was written."""
    joined = folder / os.path.expanduser(text)
    # After a symbolic link, `..` cannot be folded as text.
    return os.path.realpath(joined) if ".." in joined.parts else str(joined)


def yaml_files(folder: Path) -> dict[str, Path]:
    """The YAML files of a folder, by name without the extension."""
    try:
        files = sorted(folder.iterdir(), reverse=True)
    except OSError:
        return {}
    found = {file.stem: file for file in files if file.suffix.lower() in SUFFIXES}
    return dict(sorted(found.items()))


def recipe_files(config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    """The recipes that a name can choose. One of the user's hides the built-in one."""
    return _files_in(_recipe_folders(config_dirs))


def group_files(group: str) -> dict[str, Path]:
    """The built-in files of a group."""
    return yaml_files(shipped("configs") / group)


def choice_files(group: str, config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    """The files that `group=NAME` can choose. One of the user's hides the built-in one."""
    return _files_in(_group_folders(group, config_dirs))


def is_group(name: str, config_dirs: Sequence[Path] = ()) -> bool:
    """As in Hydra, every folder in a config folder is a group."""
    is_name = all(part.replace("-", "_").isidentifier() for part in name.split("/"))
    return is_name and name != "recipe" and any(map(os.path.isdir, _group_folders(name, config_dirs)))


def find_recipe(name: str, extended_by: Path | None = None, config_dirs: Sequence[Path] = ()) -> Path:
    """The file of a recipe. A recipe finds its parents beside itself first, and never finds itself."""
    refuse_url("the recipe ", name)
    folder = extended_by.parent if extended_by else Path.cwd()
    names = recipe_files(config_dirs)
    if _is_path(name):
        folders = [folder, *config_dirs] if extended_by else [*config_dirs, folder]
        file = _first(name, [*folders, Path.cwd() / "configs"])
        return file or _refuse_path(f"the recipe {shown(name)}", name, folder, names)
    folders = _recipe_folders(config_dirs)
    folders = [folder, *folders] if extended_by else [*folders, folder]
    if file := _first(name, [*folders, Path.cwd() / "configs"], but=extended_by):
        return file
    raise InputError(
        f"there is no recipe {shown(name)}.{did_you_mean(name.lower(), names)} "
        f"Use one of {', '.join(map(shown, names))}, or the path of a YAML file."
    )


def find_choice(group: str, name: str, named_in: Path | None, config_dirs: Sequence[Path] = ()) -> Path:
    """The file that `group=name` chooses, by its name or its path. A file never finds itself by name."""
    refuse_url(f"{group}=", name)
    folder = named_in.parent if named_in else Path.cwd()
    folders, options = _group_folders(group, config_dirs), choice_files(group, config_dirs)
    if name.lower().endswith(SUFFIXES):
        return _first(name, [folder, *folders]) or _refuse_path(
            f"{group}={shown(name)}", name, folder, options
        )
    if named_in and named_in.is_relative_to(shipped("recipes")):
        folders.remove(Path.cwd() / "configs" / group)  # A built-in recipe is the same in every folder.
    file = _first(name, folders, but=named_in)
    if file and file.suffix.lower() in SUFFIXES:
        return file
    hint = " To sweep over names, add -m." if set(name) & set(",(") else did_you_mean(name.lower(), options)
    raise InputError(
        f"{group}={shown(name)} is not known.{hint} Use {', '.join(map(shown, options))}"
        f"{' or ' if options else ''}a YAML file.{_OTHER_WAYS.get(group, '')}"
    )


def _recipe_folders(config_dirs: Sequence[Path]) -> list[Path]:
    named = [place for folder in config_dirs for place in (folder, folder / "recipe")]
    return [*named, Path.cwd() / "recipes", shipped("recipes")]


def _group_folders(group: str, config_dirs: Sequence[Path]) -> list[Path]:
    return [folder / group for folder in (*config_dirs, Path.cwd() / "configs", shipped("configs"))]


def _files_in(folders: Sequence[Path]) -> dict[str, Path]:
    return {name: file for folder in reversed(folders) for name, file in yaml_files(folder).items()}


def _first(name: str, folders: Sequence[Path], but: Path | None = None) -> Path | None:
    """The file in the first folder that has it. A name may leave out the extension."""
    for folder in folders:
        path = Path(absolute(name, folder)) if _is_path(name) else folder / name
        exists = _is_path(name) and os.path.exists(path)
        file = path if exists else yaml_files(path.parent).get(path.name if name else "")
        if file and not (but and os.path.realpath(file) == os.path.realpath(but)):
            return file
    return None


def _is_path(name: str) -> bool:
    return "/" in name or name.lower().endswith(SUFFIXES)


def _refuse_path(given: str, name: str, folder: Path, built_in: dict[str, Path]) -> NoReturn:
    file = Path(absolute(name, folder))
    siblings = yaml_files(file.parent)
    hint = did_you_mean(file.name, (other.name for other in siblings.values()))
    hint = hint or did_you_mean(file.stem, built_in)
    raise InputError(f"{given}: there is no file {short_path(file)}.{hint or ' Check the path.'}")
