"""Lightning with FSDP2 fine-tunes whisper-tiny, with LayerDrop, to name the pitch of a tone.

python examples/whisper_layerdrop.py
"""

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from keepstep_lightning import KeepStep

PRETRAINED = "openai/whisper-tiny"
SAMPLING_RATE = 16000
TONES = {"a low tone": 110, "a middle tone": 440, "a high tone": 1760}


class Transcriber(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = WhisperForConditionalGeneration.from_pretrained(
            PRETRAINED, encoder_layerdrop=0.3, decoder_layerdrop=0.3
        )

    def configure_model(self):
        for module in [*self.model.model.encoder.layers, *self.model.model.decoder.layers, self.model]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        torch.manual_seed(self.global_rank)  # The ranks then drop different layers.

    def training_step(self, batch):
        loss = self.model(**batch, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=5e-5)


def samples():
    processor = WhisperProcessor.from_pretrained(PRETRAINED)
    seconds = torch.arange(SAMPLING_RATE) / SAMPLING_RATE
    for text, pitch in TONES.items():
        wave = torch.sin(2 * torch.pi * pitch * seconds).numpy()
        audio = processor(wave, sampling_rate=SAMPLING_RATE, return_tensors="pt")
        yield {
            "input_features": audio.input_features[0],
            "labels": torch.tensor(processor.tokenizer(text).input_ids[1:]),
        }


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        callbacks=[KeepStep()],
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Transcriber(), torch.utils.data.DataLoader(list(samples())))
