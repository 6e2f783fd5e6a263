"""A server's life: it listens, loads, serves, and on a signal finishes what it has begun."""

import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import uvicorn

from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError
from jaxllm.language_model import LanguageModel
from jaxllm.server import connections
from jaxllm.server.app import Service, Settings
from jaxllm.server.worker import Worker


class _Server(uvicorn.Server):
    worker: Worker | None = None

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or bool(self.worker and self.worker.draining)


def serve(load: Callable[[], LanguageModel], host: str, port: int, settings: Settings) -> None:
    """The engine stays in the main thread, which hears the signals. HTTP has a thread of its own, on process 0."""
    with hosts.together():  # first, so that a port in use is heard of before the weights load
        listener = _listen(host, port) if hosts.is_first() else None
    if listener:
        settings.access.is_exposed = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    service = Service(settings)
    server = _Server(http_config(service, settings.max_queue + connections.SPARE_CONNECTIONS))

    def answer() -> None:
        try:
            server.run([listener] if listener else None)  # it returns once every reply is sent
        finally:
            if server.worker:
                server.worker.stop()

    if listener:
        threading.Thread(target=answer, daemon=True).start()
    # Process 0 accepts a constraint for all the hosts.
    hosts.check_alike("its version of llguidance", version("llguidance"))
    lm = load()
    lm._engine.take_whole_cache(serving=True)
    worker = server.worker = Worker(lm._engine)
    service.start(worker)

    def drain(*_: object) -> None:
        worker.draining = True
        _on_signals(signal.SIG_DFL)

    _on_signals(drain)
    if listener:
        _announce(listener, settings, lm)
    worker.run()


def http_config(service: Service, most_connections: int) -> uvicorn.Config:
    return uvicorn.Config(
        service,
        http=partial(connections.Connection, limit=connections.connection_limit(most_connections)),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_level="error",  # a warning for each malformed request would let anyone fill the log
        timeout_keep_alive=connections.KEEP_ALIVE_SECONDS,
    )


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise JaxLLMError(f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # for a client that has vanished, while its reply still fits the buffers
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * connections.STALL_SECONDS)
    return listener


def _announce(listener: socket.socket, settings: Settings, lm: LanguageModel) -> None:
    host, port = listener.getsockname()[:2]
    if settings.access.is_exposed and not settings.access.api_keys:
        print("Anyone who can reach this address can use the model. Set JAXLLM_API_KEY.", file=sys.stderr)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    size = f"a cache of {lm._engine.cache_tokens:,} tokens, for up to {lm.max_batch_size} requests"
    reuse = "" if lm._engine.placement.reuses_prefixes else ", without prefix reuse"
    line = f"Serving {settings.model_name} at {url} with {size} of up to {lm.max_length:,} tokens{reuse}"
    print(line, file=sys.stderr, flush=True)
