"""The feed-forward model and its training loop, as a PyTorch notebook has them."""

import copy

import numpy as np
import torch
from torch import nn

from jaxlm import neural


class Trainer:
    """Trains copies of a one-layer jaxlm model, on windows that are cut beforehand."""

    def __init__(
        self, model: neural.FeedForward, data: neural.Examples, batch: int, rate: float, device: str
    ) -> None:
        embedding = nn.Embedding.from_pretrained(_tensor(model.params["embedding"]), freeze=False)
        hidden, output = (_linear(model.params[name]) for name in ("hidden_0", "output"))
        self.network = nn.Sequential(embedding, nn.Flatten(), hidden, nn.ReLU(), output).to(device)
        self.contexts, self.targets = (_tensor(ids).long().to(device) for ids in data)
        self.batch, self.rate, self.device = batch, rate, device

    def epoch(self, threads: int) -> float:
        torch.set_num_threads(threads)
        return self._steps(torch.randperm(len(self.targets), device=self.device))

    def fifth_loss(self) -> float:
        return self._steps(torch.arange(self.batch, device=self.device).repeat(5))

    def _steps(self, order: torch.Tensor) -> float:
        network = copy.deepcopy(self.network)
        optimizer = torch.optim.Adam(network.parameters(), self.rate)
        for rows in order.split(self.batch):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(self.contexts[rows]), self.targets[rows])
            loss.backward()
            optimizer.step()
        return loss.item()


def _tensor(array: object) -> torch.Tensor:
    return torch.tensor(np.asarray(array))


def _linear(params: dict[str, object]) -> nn.Linear:
    weight = _tensor(params["kernel"]).T
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": _tensor(params["bias"])})
    return layer
