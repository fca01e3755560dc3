"""The parts that release 0.1.0 made of the same files, and what has been corrected since."""

from collections.abc import Sequence
from functools import cached_property

from hyperlaunch.data.first_release import render
from hyperlaunch.data.first_release.difference import describe_difference
from hyperlaunch.data.parts import Part, PartBuilder
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles, find_tokenizer


class FirstReleaseBuilder(PartBuilder):
    read = render.read_passages

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        files = find_tokenizer(self.config, self.pretrained_dir)
        return render.Files(files.main, files.template)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return render.load_tokenizer(self.tokenizer_files)


def describe_changes(
    old: Sequence[Part], old_tokenizer: Tokenizer, new: Sequence[Part], new_tokenizer: Tokenizer
) -> list[str]:
    sentences = [
        describe_difference(before.corpus, old_tokenizer, after.corpus, new_tokenizer)
        for before, after in zip(old, new, strict=True)
        if before.corpus and after.corpus and before.corpus.digest != after.corpus.digest
    ]
    return [
        *sentences,
        "Training goes on with the corrected data, at the same count of samples. Sequences may be "
        "packed and shuffled anew, so the current epoch may repeat or skip some.",
    ]
