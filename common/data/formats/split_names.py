"""Which split of a data set a file's or a folder's name stands for."""

import re

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def split_of(name: str) -> str | None:
    """train, val or test, for names such as Train, val2017 or ILSVRC2012_img_val.tar."""
    splits = {_SPLITS.get(word.lower()) for word in _WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def splits_among(folders: dict[str, bool]) -> list[str]:
    """Those of these folders that are splits. Each says whether it holds folders in turn.

    "train" may be a class among vehicles, and ImageNet has "bullet train" and "test tube".
    """
    named = {name: split for name in sorted(folders) if (split := split_of(name))}
    kinds = set(named.values())
    bare_kinds = {split for name, split in named.items() if name.lower() in _SPLITS}
    # Where no other folder is as deep, this one holds the classes.
    deep = {name for name, has_folders in folders.items() if has_folders}
    is_alone_deep = bool(deep) and deep <= named.keys() and len(folders) > 1

    are_most = 2 * len(named) >= len(folders)
    if len(bare_kinds) > 1 or (len(kinds) > 1 and are_most) or (is_alone_deep and are_most):
        return list(named)
    return []
