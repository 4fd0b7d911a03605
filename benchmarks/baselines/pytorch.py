"""The feed-forward model and its training loop in PyTorch: eager, compiled, or as a CUDA graph."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import nn

from jaxlm import neural
from jaxlm.bench.shapes import LEARNING_RATE, Shape


class Trainer:
    """Trains a copy of a one-layer jaxlm model, on windows that are cut beforehand.

    The `mode` is "eager", which leaves Adam as it comes; "fused", which fuses it; or "compiled" or
    "graph", which do more besides.
    """

    def __init__(
        self, shape: Shape, data: neural.Examples, device: str, mode: str, threads: int
    ) -> None:
        torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")  # as in JAX
        params = shape.model().params
        embedding = nn.Embedding.from_pretrained(_tensor(params["embedding"]), freeze=False)
        hidden, output = (_linear(params[name]) for name in ("hidden_0", "output"))
        self.network = nn.Sequential(embedding, nn.Flatten(), hidden, nn.ReLU(), output).to(device)
        self.initial = {name: value.clone() for name, value in self.network.state_dict().items()}
        self.contexts, self.targets = (_tensor(ids).long().to(device) for ids in data)
        self.shape, self.device, self.threads = shape, device, threads
        options = {} if mode == "eager" else {"fused": True, "capturable": mode == "graph"}
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, **options)
        # Or the second model would be compiled for shapes that may vary, which is slower.
        self.loss = torch.compile(self._loss, dynamic=False) if mode == "compiled" else self._loss
        self.step = self._captured() if mode == "graph" else self._step

    def epoch(self) -> float:
        order = torch.randperm(len(self.targets), device=self.device)
        return self._steps(order.split(self.shape.batch))

    def loss_at_step(self, steps: int) -> float:
        """Return the loss after repeated steps on the first batch, from the initial weights."""
        self.network.load_state_dict(self.initial)
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()
        return self._steps([torch.arange(self.shape.batch, device=self.device)] * steps)

    def _steps(self, batches: Iterable[torch.Tensor]) -> float:
        torch.set_num_threads(self.threads)
        for rows in batches:
            loss = self.step(rows)
        return loss.item()  # which waits for the device

    def _loss(self, contexts: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.shape.dtype == "float32":
            return nn.functional.cross_entropy(self.network(contexts), targets)
        with torch.autocast(self.device, torch.bfloat16, cache_enabled=False):
            return nn.functional.cross_entropy(self.network(contexts), targets)

    def _step(self, rows: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(self.contexts[rows], self.targets[rows])
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def _captured(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """A step that replays one graph. Capturing needs a warm-up on a stream of its own."""
        fixed_rows = torch.arange(self.shape.batch, device=self.device)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self._step(fixed_rows)
        torch.cuda.synchronize()
        self.optimizer.zero_grad()
        # By default a CUDA call from any other thread, such as one of JAX's, would end the capture.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            loss = self._step(fixed_rows)

        def replay(rows: torch.Tensor) -> torch.Tensor:
            fixed_rows.copy_(rows)
            graph.replay()
            return loss

        return replay


def products(dtype: str, device: str) -> str:
    """The arithmetic in which a `Trainer` multiplies matrices of `dtype`."""
    has_tf32 = device == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    return "TF32" if dtype == "float32" and has_tf32 else dtype


def _tensor(array: object) -> torch.Tensor:
    return torch.tensor(np.asarray(array))


def _linear(params: dict[str, object]) -> nn.Linear:
    weight = _tensor(params["kernel"]).T
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": _tensor(params["bias"])})
    return layer
