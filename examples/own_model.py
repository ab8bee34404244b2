"""Put M2ALinear into a plain PyTorch model: one network for many sensors, each of which reads a little differently.

python examples/own_model.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from m2a_kernels import M2ALinear

SENSORS, FEATURES = 20, 16


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = M2ALinear(nn.Linear(FEATURES, 64), num_ids=SENSORS, rank=4)
        self.output = nn.Linear(64, 1)

    def forward(self, x: Tensor, sensor: Tensor) -> Tensor:
        return self.output(F.gelu(self.hidden(x, sensor))).squeeze(-1)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    gains = (1 + torch.randn(SENSORS, FEATURES)) / FEATURES**0.5

    def generate(count: int) -> tuple[Tensor, Tensor, Tensor]:
        x, sensor = torch.randn(count, FEATURES), torch.randint(SENSORS, (count,))
        return x, sensor, (x * gains[sensor]).sum(1)

    errors = {}
    for name, hide in (("with ids", False), ("without ids", True)):
        model = Network()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
        for _ in range(args.steps):
            x, sensor, y = generate(128)
            optimizer.zero_grad()
            F.mse_loss(model(x, sensor.fill_(-1) if hide else sensor), y).backward()
            optimizer.step()
        x, sensor, y = generate(2000)
        errors[name] = F.mse_loss(model(x, sensor.fill_(-1) if hide else sensor), y).item()
        print(f"squared error on new generated readings, {name}: {errors[name]:.3f}")
    return errors


if __name__ == "__main__":
    main()
