"""keepstep from LightningCLI's YAML, with no mention of it in the code.

python examples/cli.py fit --config examples/cli.yaml
"""

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

if __name__ == "__main__":
    LightningCLI(DemoModel, BoringDataModule, save_config_callback=None)
