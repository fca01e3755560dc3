"""Which weights the server holds, and how it gets others."""

from contextlib import suppress
from typing import Any, NamedTuple

from hyperlaunch.launch.cluster.server import LATEST, VERSION
from hyperlaunch.sampling.vllm.connection import Connection, Fault, Refused, Unavailable
from hyperlaunch.sampling.vllm.weights_folder import WeightsFolder

_FIRST_WEIGHTS = "default"  # the label with which a server starts
_ANY_RUN = "hyperlaunch-"


class Version(NamedTuple):
    """The names of a policy's parts in the folder and on the server. None: it has no such part."""

    whole: str | None
    adapter: str | None


class Served:
    def __init__(
        self, server: Connection, folder: WeightsFolder, run_label: str, is_prequantized: bool
    ) -> None:
        self._server, self._folder, self._run_label = server, folder, run_label
        self._is_prequantized = is_prequantized
        self.loaded: str | None = None  # the whole weights whose loading was seen to its end
        self._is_loading = False  # The label is then ahead of the weights, and the server is paused.

    async def hold(self, version: Version) -> str:
        """Make the server hold the version. Returns the name of the model to ask for."""
        names = await self._models()
        if version.whole is not None:
            label = (await self._develop("/weight_info"))["weight_version"]
            if self.loaded is not None:
                self._refuse_other_run(label)
            if self._is_loading or label != version.whole or self.loaded != version.whole:
                await self._load_whole(version.whole)
        if version.adapter is not None and version.adapter not in names:
            for old in (name for name in names if name.startswith(self._run_label)):
                with suppress(Refused):  # A restart has done it.
                    await self._server.call("/v1/unload_lora_adapter", {"lora_name": old})
            await self._load_adapter(version.adapter)
        return version.adapter or names[0]

    async def lists(self, model: str) -> bool:
        return model in await self._models()

    def check_sampled_by(self, version: Version, labels: set[str]) -> None:
        if version.whole is None:
            if any(label.startswith(_ANY_RUN) for label in labels):
                raise self._server.error(
                    "holds another run's weights in place of its model's, so this run's adapter would lie on "
                    "the wrong base. Restart it."
                )
        elif not labels:
            raise self._server.error(f"does not say which weights answered. Use vLLM {VERSION} or later.")
        elif labels != {version.whole}:
            self._refuse_other_run(min(labels - {version.whole}))
            raise Unavailable("has been restarted")

    def _refuse_other_run(self, label: str) -> None:
        if label != _FIRST_WEIGHTS and not label.startswith(self._run_label):
            raise self._server.error("has got other weights from someone else. Give each run its own server.")

    async def _models(self) -> list[str]:
        """The base model comes first."""
        listed = await self._server.call("/v1/models")
        with suppress(KeyError, TypeError):
            if names := [str(card["id"]) for card in listed["data"]]:
                return names
        raise self._server.error("is no vLLM server: it lists no models.")

    async def _load_whole(self, name: str) -> None:
        if self._is_prequantized:
            await self._refuse_quantized()
        self._is_loading = True
        await self._develop("/pause?mode=abort&clear_cache=true", {})
        # The label goes first. Else a restart between the two would leave it on the server's first weights.
        await self._develop("/update_weight_version", {"new_version": name})
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder.of(name))}}
        try:
            await self._develop("/collective_rpc", reload)
        except Fault as fault:
            raise Fault(f"{fault}. It must have the run's model, and {self._must_see}") from None
        await self._develop("/resume", {})
        self.loaded, self._is_loading = name, False

    async def _load_adapter(self, name: str) -> None:
        body = {"lora_name": name, "lora_path": str(self._folder.of(name))}
        try:
            await self._server.call("/v1/load_lora_adapter", body)
        except Fault as fault:
            raise Fault(f"{fault}. generation.merge_adapter=true sends whole weights instead") from None
        except Refused as refusal:
            if await self.lists(name):  # An attempt that was given up has got through after all.
                return
            if name in str(refusal):
                raise self._server.error(f"does not find the adapter. It must {self._must_see}.") from None
            if refusal.status == 404:
                raise self._server.error("takes no adapters while it runs.") from None
            raise

    async def _refuse_quantized(self) -> None:
        """It would copy plain weights into the places of packed ones."""
        info = await self._develop("/server_info?config_format=json")
        if kind := info["vllm_config"]["model_config"]["quantization"]:
            raise self._server.error(
                f"holds the model as {kind}, and the run sends whole weights that are not. Start it "
                f"with {self._folder.path / LATEST} as its model and with "
                "--skip-tokenizer-init, and else as follows."
            )

    async def _develop(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Call a route that only a server in development mode has."""
        try:
            return await self._server.call(path, body)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            raise self._server.error(
                f"takes no whole weights. That needs vLLM {VERSION} or later, with VLLM_SERVER_DEV_MODE=1."
            ) from None

    @property
    def _must_see(self) -> str:
        return f"see {self._folder.path} under that path (generation.server_dir)"
