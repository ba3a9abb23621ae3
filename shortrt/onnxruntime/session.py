"""InferenceSession, over `load`."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shortrt.errors import ArgumentError, Error, require
from shortrt.execution.function import flat_call
from shortrt.loading import load, loads
from shortrt.onnxruntime.binding import IOBinding, OrtValue
from shortrt.onnxruntime.options import RefusesTheRest, RunOptions, SessionOptions, refusal
from shortrt.onnxruntime.providers import CPU, choose

Feed = Mapping[str, Any]
Names = Sequence[str] | None
Variant = tuple[Callable[..., Any], list[str]]  # a program's call, and the names of its arguments


@dataclass
class NodeArg:
    """An input or an output. An axis of its shape is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    domain: str
    description: str
    version: int
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


class InferenceSession(RefusesTheRest):
    """An ONNX model, from a path or from bytes, compiled for the first of the providers that is available."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: Any,
    ) -> None:
        require("onnx", "onnx")
        from shortrt.compiler.frontends.onnx.sessions import describe

        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise ArgumentError(f"InferenceSession takes a path or bytes, but got {type(path_or_bytes).__name__}.")
        self._options = options = sess_options or SessionOptions()
        refused = [
            f"SessionOptions.{key}" for key in ("enable_profiling", "optimized_model_filepath") if getattr(options, key)
        ]
        if refused := refused + sorted(others.keys() - {"disabled_optimizers", "enable_fallback"}):
            raise refusal(refused[0])
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
        self._model, self._sizes = describe(self._source), dict(options._sizes)
        self._required = {each.name for each in self._model.inputs}
        self._unranked = [each.name for each in self._model.inputs if each.shape is None]
        self._places = {each.name: at for at, each in enumerate(self._model.outputs)}
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Compile it again for these."""
        self._provider, self._device = choose(providers, provider_options, self._options.intra_op_num_threads)
        self._variants: dict[object, Variant] = {}
        self._usual = None if self._unranked else self._variant(dict.fromkeys(self._required))

    def _variant(self, feed: Feed) -> Variant:
        """A program has its initializers compiled in, and knows the rank of each input."""
        from shortrt.compiler.frontends.onnx.sessions import changed

        if missing := self._required - feed.keys():
            raise ArgumentError(f"The required inputs {sorted(missing)} are missing from the feed {list(feed)}.")
        overridden = frozenset(feed.keys() - self._required)
        if unknown := overridden - {each.name for each in self._model.overridable}:
            raise ArgumentError(
                f"The model has no input {min(unknown)!r}.\nIt has: {', '.join(sorted(self._required))}."
            )
        overridden = frozenset(name for name in overridden if feed[name] is not None)
        ranks = {name: np.ndim(_unwrapped(feed[name])) for name in self._unranked}
        if (key := (overridden, *ranks.values())) not in self._variants:
            source: Any = self._source
            if overridden or ranks or self._sizes or self._model.labels:
                source = changed(source, overridden, ranks, self._sizes)
            function = (loads if isinstance(source, bytes) else load)(source, self._device)["main"]
            self._variants[key] = flat_call(function), [str(each.name) for each in function.signature.inputs]
        return self._variants[key]

    def _call(self, names: Names, feed: Feed, options: RunOptions | None) -> list[Any]:
        """The program's own results."""
        if options is not None and options.terminate:
            raise Error("The run was not started, since its options have terminate set.")
        call, inputs = self._usual if self._usual and feed.keys() == self._required else self._variant(feed)
        results = call(*[_unwrapped(feed[name]) for name in inputs])
        results = list(results) if type(results) is tuple else [results]
        try:
            return [results[self._places[name]] for name in names] if names else results
        except KeyError as error:
            raise ArgumentError(f"The model has no output {error}.\nIt has: {', '.join(self._places)}.") from None

    def run(self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None) -> list[Any]:
        """The named outputs, or all for None, as ndarrays. That of a ZipMap is a list of dicts."""
        results = self._call(output_names, input_feed, run_options)
        results.reverse()
        # An array that nothing else refers to hands over its memory.
        arrays: list[Any] = [results.pop().numpy() for _ in range(len(results))]
        if self._model.labels or self._model.columns:
            return list(map(self._labelled, output_names or self._places, arrays))
        return arrays

    def _labelled(self, name: str, array: Any) -> Any:
        if keys := self._model.columns.get(name):
            return [dict(zip(keys, row, strict=True)) for row in np.atleast_2d(array).tolist()]
        return self._model.labels[name][array, ...] if name in self._model.labels else array

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`run` on another thread, which then calls `callback(results, user_data, error)`. No error is ""."""
        feed = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in input_feed.items()}

        def work() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, name="shortrt-run").start()

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        """`run`, whose results stay on the device."""
        names = output_names or list(self._places)
        if mapped := self._model.columns.keys() & set(names):
            raise refusal(f"OrtValues for a ZipMap, such as {min(mapped)!r}")
        results = zip(names, self._call(names, input_dict_ort_values, run_options), strict=True)
        return [OrtValue(self._labelled(name, x.numpy()) if name in self._model.labels else x) for name, x in results]

    def io_binding(self) -> IOBinding:
        """An empty one."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run on the bound inputs, into the bound outputs."""
        if not iobinding.targets:
            raise ArgumentError("The binding has no output.\nName one with bind_output().")
        results = self.run_with_ort_values(list(iobinding.targets), iobinding.inputs, run_options)
        for at, target in enumerate(iobinding.targets.values()):
            if target is not None:
                target.update_inplace(results[at].array)
                results[at] = target
        iobinding.results = results

    def _arguments(self, given: Sequence[Any], sizes: Mapping[Any, int]) -> list[NodeArg]:
        return [NodeArg(name, kind, [sizes.get(axis, axis) for axis in shape or ()]) for name, kind, shape in given]

    def get_inputs(self) -> list[NodeArg]:
        """Those that a feed must have."""
        return self._arguments(self._model.inputs, self._sizes)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Those that a feed may have. Each new choice of them compiles the model again."""
        return self._arguments(self._model.overridable, self._sizes)

    def get_outputs(self) -> list[NodeArg]:
        """With the shapes that the file states."""
        return self._arguments(self._model.outputs, {})

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says about itself."""
        return ModelMetadata(*self._model.metadata.values())

    def get_providers(self) -> list[str]:
        """The one that runs it, and then the CPU's."""
        return list(dict.fromkeys((self._provider, CPU)))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """None of the providers has any to report."""
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> SessionOptions:
        """Those that it was made with."""
        return self._options

    def disable_fallback(self) -> None:
        """It has no effect, since a run that fails is never tried on another provider."""


def _unwrapped(value: Any) -> Any:
    return value.array if type(value) is OrtValue else value
