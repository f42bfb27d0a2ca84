"""The key-value store that the client's creator shares between its processes."""

from jax_kiln._native import ffi, lib
from jax_kiln.runtime.native_calls import CData, Owner, bytes_of, raise_if_error
from jax_kiln.support.errors import InvalidArgument

_PATIENCE_MILLISECONDS = 300_000  # As long as `jax.distributed.initialize` waits.


class CallbackStore:
    def __init__(self, store: CData) -> None:
        if ffi.NULL in (store.get, store.put):
            raise InvalidArgument("A client in several processes needs a key-value store.")
        self._get, self._get_argument = store.get, store.get_argument
        self._put, self._put_argument = store.put, store.put_argument

    @staticmethod
    def _args(owner: Owner, c_type: str, key: str, argument: CData) -> CData:
        args = owner.new(c_type, {"struct_size": ffi.sizeof(c_type), "argument": argument})
        args.key, args.make_error = owner.text(key.encode()), lib.pjrt_error_maker()
        return args

    def put(self, key: str, value: bytes) -> None:
        owner = Owner()
        args = self._args(owner, "pjrt_put_args", key, self._put_argument)
        args.value = owner.text(value)
        raise_if_error(self._put(args))

    def get(self, key: str) -> bytes:
        owner = Owner()
        args = self._args(owner, "pjrt_get_args", key, self._get_argument)
        args.timeout_milliseconds = _PATIENCE_MILLISECONDS
        raise_if_error(self._get(args))
        value = bytes_of(args.value)
        args.deleter(args.value.data)
        return value
