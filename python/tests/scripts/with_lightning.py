"""Usage: with_lightning.py FOLDER STRATEGY [CHECKPOINT]. "ours" is shardopt's own strategy."""

import sys
from pathlib import Path

import lightning
import torch
from toy import ADAM, Toy, tokens


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.toy = Toy()
        del self.toy.spare

    def training_step(self, batch):
        return self.toy(batch)

    def validation_step(self, batch):
        self.log("loss", self.toy(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


folder, strategy, *checkpoint = sys.argv[1:]
if strategy == "ours":
    import shardopt

    strategy = shardopt.lightning.Strategy(stage=3)
rows = torch.utils.data.DataLoader(torch.cat([tokens(step, 0) for step in range(8)]), 2)
saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
trainer = lightning.Trainer(
    strategy=strategy,
    devices=2,
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    callbacks=[saving],
    logger=False,
    enable_progress_bar=False,
)
module = Module()
trainer.fit(module, rows, rows, ckpt_path=next(iter(checkpoint), None))
loss = trainer.validate(module, rows, verbose=False)[0]["loss"]
if trainer.is_global_zero:
    torch.save([module.state_dict(), torch.tensor(loss)], Path(folder, "result.pt"))
