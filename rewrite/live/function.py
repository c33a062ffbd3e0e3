"""The callable that `mprewrite.function` returns.

It is a tf.function whose body traces the user's function in float32, rewrites that trace, and calls the result. So
arguments, results, retracing and the creation of variables are TensorFlow's own. To be saved in checkpoints and
SavedModels, it overrides and calls underscore methods of `Trackable`, which a TensorFlow upgrade may change.
"""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from mprewrite.errors import UsageError
from mprewrite.garbage import RARE_COLLECTION
from mprewrite.ir import tensorflow_internals as internals
from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import SCOPE
from mprewrite.ir.model import Variable
from mprewrite.live.converting import convert_trace, loops_over_steps
from mprewrite.live.keras_files import Resumable, join_model, join_model_class
from mprewrite.live.keras_steps import compilation_of
from mprewrite.live.keywords import Float32Functions, check_keywords
from mprewrite.live.master_copies import MasterCopies, widened_inputs
from mprewrite.live.messages import errors_naming_options
from mprewrite.live.outer_gradients import failing_gradients
from mprewrite.live.reading import read_trace
from mprewrite.live.registering import register
from mprewrite.live.skips import SkipWatch
from mprewrite.live.state import State
from mprewrite.live.tracing import can_leave_replica, is_in_replica, is_traced_for_rewriting, trace_call
from mprewrite.options import Options, chosen_loss_scale
from mprewrite.passes.context import Context
from mprewrite.report import Report

_GRADIENT_CURE = "Put the tape and the update inside the function that you give to mprewrite.function."


class _Caller(enum.Enum):
    """The kind of context that calls the function. Each has its own traces, and a SavedModel holds only PYTHON's."""

    PYTHON = enum.auto()
    GRAPH = enum.auto()
    XLA = enum.auto()
    REPLICAS = enum.auto()

    @classmethod
    def current(cls) -> _Caller:
        return cls.PYTHON if tf.executing_eagerly() else cls.XLA if internals.is_compiling() else cls.GRAPH


class MixedFunction(internals.Trackable, Resumable):  # type: ignore[misc]
    """A function that runs in mixed precision. `report` describes its latest trace, and is None before the first."""

    def __init__(self, fn: Callable[..., Any], options: Options, keywords: Mapping[str, Any]) -> None:
        check_keywords(keywords)
        self._fn: Any = fn._fn if isinstance(fn, MixedFunction) else fn
        self._keywords: dict[str, Any] = {**(fn._keywords if isinstance(fn, MixedFunction) else {}), **keywords}
        functools.update_wrapper(self, self._fn, updated=())
        delattr(self, "__wrapped__")  # Or a tf.function around this one would unwrap it.
        with suppress(ValueError):  # A built-in has none.
            self.__signature__ = inspect.signature(self._fn)
        self.__name__: str = getattr(self._fn, "__name__", type(self._fn).__name__)
        self.report: Report | None = None
        self._options, self._attribute = options, ""
        self._state, self._skips = State(chosen_loss_scale(options)), SkipWatch(self._warn)
        self._copies = MasterCopies(self._handle_deferred_dependencies, self._warn)
        self._compilation = compilation_of(self._fn)
        self._float32 = Float32Functions(self._fn, self._keywords)
        self._functions: dict[_Caller, Any] = {}
        self._warnings: set[str] = set()

    @property
    def loss_scale(self) -> Any:
        """The variable that holds the loss scale."""
        return self._state.find("loss_scale")

    @property
    def skipped_steps(self) -> Any:
        """The variable that counts the steps that were skipped because a gradient was not finite."""
        return self._state.find("skipped_steps")

    def __getattr__(self, name: str) -> Any:
        """Return a variable of a further set, such as `skipped_steps_1`, once a trace has made it."""
        variables = self._state.by_name() if name.startswith(("loss_scale_", "skipped_steps_")) else {}
        if name not in variables:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return variables[name]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly():
            self._warn("runs in float32 and without loss scaling while tf.config.run_functions_eagerly is on.")
            return self._fn(*args, **kwargs)
        if self._compilation:
            self._follow_compilation()
        caller = _Caller.current()
        if is_in_replica() and caller is not _Caller.XLA and can_leave_replica():
            merge_call = tf.distribute.get_replica_context().merge_call  # Makes one call for all the replicas.
            return merge_call(lambda *given: self._call(_Caller.REPLICAS, given, {}), args=(args, kwargs))
        return self._call(caller, args, kwargs)

    def _follow_compilation(self) -> None:
        """Forget the traces if the Keras model has been compiled again: its optimizer or loss may have changed."""
        before, self._compilation = self._compilation, compilation_of(self._fn)
        if any(map(operator.is_not, before, self._compilation)):
            self._float32, self._functions = Float32Functions(self._fn, self._keywords), {}
            self._copies.expect_new_optimizer()

    def _call(self, caller: _Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if caller is not _Caller.PYTHON and is_traced_for_rewriting():
            return self._float32_for(caller)(*args, **kwargs)  # An enclosing mprewrite.function rewrites it.
        result = self._function_for(caller)(*args, **kwargs)
        self._skips.note_call()
        return result

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the mixed-precision trace for these arguments, as a tf.function does."""
        return self._function_for(_Caller.PYTHON).get_concrete_function(*args, **kwargs)

    def experimental_get_compiler_ir(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what XLA makes of the mixed-precision trace, as a tf.function with `jit_compile=True` does."""
        return self._function_for(_Caller.PYTHON).experimental_get_compiler_ir(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name
        join_model_class(owner)

    def __get__(self, instance: Any, owner: type | None = None) -> MixedFunction:
        """Bind to an instance, with state of its own. The bound method becomes an attribute, for tf.Module to track."""
        if instance is None or not hasattr(self._fn, "__get__") or inspect.ismethod(self._fn):
            return self
        name = self._attribute
        if inspect.getattr_static(type(instance), name, None) is not self:  # It must not hide a subclass's method.
            name = "_" + getattr(self, "__qualname__", name).replace(".", "_")
        if not hasattr(instance, "__dict__"):
            raise UsageError(f"A {type(instance).__name__} has no __dict__ to keep the state of {name} in. Add one.")
        if isinstance(known := vars(instance).get(name), MixedFunction):
            return known
        method = MixedFunction(self._fn.__get__(instance, owner), self._options, self._keywords)
        if vars(instance).setdefault(name, method) is method and isinstance(instance, internals.Trackable):
            instance._track_trackable(method, name, overwrite=True)
        join_model(instance)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle the function and its scale, but no trace: those hold the original's variables."""
        values = {name: variable.numpy() for name, variable in self._state.by_name().items()}
        return MixedFunction, (self._fn, self._options, self._keywords), values

    def __setstate__(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._state.find(name).assign(value)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        saves_graphs, functions = save_type != "checkpoint", {}
        if saves_graphs and (_Caller.PYTHON in self._functions or self._float32.plain.input_signature is not None):
            functions["__call__"] = self._function_for(_Caller.PYTHON)
            functions["__call__"]._trackable_children(save_type, **kwargs)  # Tracing may add a set of variables.
        return self._state.by_name(with_watch=saves_graphs) | self._copies.by_name() | functions

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """Return the variable that a checkpoint names, so that it can be restored before the first trace."""
        copies = self._copies.by_name()
        return copies[name] if name in copies else self._state.find(name)

    def _saved_values(self) -> dict[str, Any]:
        return self._state.saved_values() | self._copies.saved_values()

    def _restore_values(self, values: Mapping[str, Array]) -> None:
        self._state.restore(values)
        self._copies.restore(values)

    def _function_for(self, caller: _Caller) -> Any:
        if caller not in self._functions:
            function = self._float32.around(functools.partial(self._trace, caller), caller is _Caller.REPLICAS)
            self._functions.setdefault(caller, function)
        return self._functions[caller]

    def _float32_for(self, caller: _Caller) -> Any:
        return self._float32.in_replicas if caller is _Caller.REPLICAS else self._float32.plain

    def _trace(self, caller: _Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add a call of the rewritten function to the graph being traced, and return its results."""
        with RARE_COLLECTION:
            trace = trace_call(self._float32_for(caller), args, kwargs)
            captures = trace.captured_inputs
            given = [each for each in tf.nest.flatten((args, kwargs)) if isinstance(each, tf.Variable)]
            model = read_trace(trace, captures, [*trace.variables, *given])
            with errors_naming_options(self._options):
                context, own_scales = convert_trace(model, self.__name__, self._options)
            self.report = context.report
            for finding in context.report.findings:
                if finding.kind == "warning":
                    self._warn(f"{finding.subject} {finding.detail}.")
            self._state.settle(context.loss_scale)
            if loops_over_steps(context):
                self._skips.expect_loops()
            return self._call_rewritten(trace, captures, context, own_scales)

    def _call_rewritten(self, trace: Any, captures: list[Any], context: Context, own_scales: list[Variable]) -> Any:
        model = context.model
        root = model.programs[0].functions[trace.name.decode()]
        added = [model.captures.get(argument) for argument in root.arguments[len(captures) :]]
        names = [variable.name.removeprefix(f"{SCOPE}/") for variable in added if variable]
        if names and is_in_replica() and tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise UsageError(
                f"{self.__name__} trains within one replica, from where it cannot make all of them skip together. "
                "Wrap the whole of strategy.run instead: mprewrite.function(lambda x: strategy.run(step, (x,)))."
            )
        suffixes = [name.removeprefix("skipped_steps") for name in names if name.startswith("skipped_steps")]
        with ExitStack() as stack:
            for suffix in suffixes:
                scale = context.loss_scale if f"loss_scale{suffix}" in names else None
                stack.enter_context(self._skips.counting(self._state.set_of(suffix), scale))
            for capture, argument in zip(captures, root.arguments, strict=False):
                if (variable := model.captures.get(argument)) and variable in own_scales and not suffixes:
                    counter = self._state.find("stalled_steps")
                    stack.enter_context(self._skips.following_own_scale(capture, variable.dtype, counter))
            inputs = [*captures, *(self._state.find(name).handle for name in names)]
            for i, widened in widened_inputs(model, root, trace).items():
                inputs[i] = stack.enter_context(self._copies.substituted(inputs[i], trace.inputs[i], widened))
            call = internals.add_call(register(root, internals.is_compiling()), inputs)
        internals.set_gradient(call, functools.partial(self._differentiate, trace, bool(names)))
        for output, original in zip(call.outputs, trace.outputs, strict=True):
            output.set_shape(original.shape)
        return trace.function_type.pack_output(call.outputs)

    def _differentiate(self, trace: Any, trains: bool, call: Any, *upstream: Any) -> Any:
        """Give a tape outside the function the float32 trace's gradients, because nothing would scale half ones."""
        if trains:
            return failing_gradients(call, f"{self.__name__} takes a training step, so it has no gradient.")
        if not is_traced_for_rewriting(at_any_depth=True):
            self._warn(f"runs in float32 where a gradient is taken through it from outside. {_GRADIENT_CURE}")
        return internals.differentiate_instead(trace, call, upstream)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warnings.warn(f"mprewrite.function({self.__name__}): {text}", RuntimeWarning, stacklevel=2)
