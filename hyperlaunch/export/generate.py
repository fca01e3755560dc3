"""Generate text from a checkpoint. It goes through an export, so it tries what a server would be given."""

import inspect
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers

from hyperlaunch.config.schema.data import DataConfig
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.chat.template import Template
from hyperlaunch.data.pictures.decode import decode, name_of, read_bytes
from hyperlaunch.data.pictures.find import has_tower
from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import write_export
from hyperlaunch.hub.model_files import CONFIG
from hyperlaunch.machine.urls import Place
from hyperlaunch.models.rewrites.timm_towers import without_timm_towers

Messages = list[dict[str, Any]]
_GPU_SHARE = 0.9  # of the free memory. The rest is for the keys and values.


def on_best_device(auto_class: Any, folder: Path) -> Any:
    on_gpu = torch.cuda.is_available()
    with without_timm_towers():
        dtype = "auto" if on_gpu else torch.float32
        model = auto_class.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
    if on_gpu and model.get_memory_footprint() > _GPU_SHARE * torch.cuda.mem_get_info()[0]:
        print("The merged model does not fit on the GPU, so it runs on the CPU.", file=sys.stderr)
        on_gpu = False
    return model.to("cuda" if on_gpu else "cpu")


class Generator:
    """Each method prints its text as it comes, and returns it."""

    def __init__(self, folder: Path, data: DataConfig, max_new_tokens: int, temperature: float) -> None:
        self.takes_pictures = has_tower(folder)
        self._spec = ProcessorSpec.of(data, folder)
        self._files = TokenizerFiles(folder / "tokenizer.json", for_pictures=bool(data.pictures))
        auto = "AutoModelForImageTextToText" if self.takes_pictures else "AutoModelForCausalLM"
        self._model = on_best_device(getattr(transformers, auto), folder)
        # AutoTokenizer would rebuild some tokenizers. The run trained with tokenizer.json as it is.
        self._tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self._options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": temperature > 0}
        if temperature > 0:
            self._options["temperature"] = temperature
        self.was_cut_off = False
        """Whether the last text reached `max_new_tokens`."""

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def continue_text(self, text: str) -> str:
        return self._generate(self._tokenizer.encode(text))

    def open_picture(self, name: str) -> Any:
        if not self.takes_pictures:
            raise InputError(f"This run's model takes no pictures. Leave {name} out.")
        load_processor(self._spec)
        file = Path(name).expanduser()
        try:
            return decode(read_bytes(file), self._spec.max_pixels, name_of(file))
        except BadRecord as error:
            raise InputError(f"{str(error).partition('. ')[0]}. Name another file.") from None

    def _answer_about(self, messages: Messages, pictures: Sequence[Any]) -> str:
        """Each `<image>` in a message that has `IN_MESSAGE` stands for one of the pictures."""
        template = Template(*self._files.chat_templates()["default"], self._files.named_tokens())
        try:
            prompt = template.render(messages, {}, prompt=True)
            if not pictures:
                return self._generate(self._tokenizer.encode(prompt, add_special_tokens=False)).strip()
            outputs = load_processor(self._spec)(pictures, prompt)
        except BadRecord as error:
            raise InputError(f"This conversation fails: {error}") from None
        ids, accepted = outputs.pop("input_ids")[0], inspect.signature(self._model.forward).parameters
        inputs = {name: torch.from_numpy(x) for name, x in outputs.items() if name in accepted}
        inputs = {
            name: x.to(self._model.device, self._model.dtype if x.is_floating_point() else None)
            for name, x in inputs.items()
            if name != "attention_mask"
        }
        return self._generate(ids.tolist(), **inputs).strip()

    def answer(self, messages: Messages, pictures: Sequence[Any] = ()) -> str:
        if self.takes_pictures and len(self._tokenizer) > 256:
            return self._answer_about(messages, pictures)
        try:
            prompt = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template refuses this conversation: {error}") from None
        # Bytes have no end token. Their template ends each message with a blank line.
        stop = {"stop_strings": "\n\n"} if len(self._tokenizer) == 256 else {}
        return self._generate(self._tokenizer.encode(prompt, add_special_tokens=False), **stop).strip()

    def _generate(self, prompt: list[int], **options: Any) -> str:
        if max(prompt, default=0) >= self._model.get_input_embeddings().num_embeddings:
            raise InputError("This text has a token that the model's vocabulary lacks. Check data.tokenizer.")
        ids = torch.tensor([prompt], device=self._model.device)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            tokenizer=self._tokenizer,
            streamer=transformers.TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True),
            **self._options,
            **options,
        )
        new_ids = output[0, len(prompt) :]
        self.was_cut_off = len(new_ids) == self._options["max_new_tokens"]
        text: str = self._tokenizer.decode(new_ids, skip_special_tokens=True)
        return text


@contextmanager
def exported(checkpoint: Place) -> Iterator[Path]:
    """The export lies in a temporary folder for as long as the model may read from it."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="hyperlaunch-chat-") as name:
        folder = Path(name)
        with redirect_stdout(sys.stderr):  # Standard output is for the model's text alone.
            write_export(checkpoint, folder, check=False)
        if not (folder / CONFIG).exists():
            raise InputError(
                f"transformers has no class for the model of {checkpoint}, so it cannot run it. "
                "`hyperlaunch export` writes the weights, for your own code to load."
            )
        if not (folder / "tokenizer.json").exists():
            raise InputError(
                f"{checkpoint} trained on tokens with no data.tokenizer, so they cannot be turned into text. "
                "Export it, and put the tokenizer's files beside the weights."
            )
        yield folder


@contextmanager
def open_generator(checkpoint: Place, max_new_tokens: int, temperature: float) -> Iterator[Generator]:
    with exported(checkpoint) as folder:
        yield Generator(folder, load_run(checkpoint).data, max_new_tokens, temperature)
