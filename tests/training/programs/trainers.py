"""The Hugging Face Trainer and then Lightning, each on a thread of its name, with slow data and evaluation."""

import threading
import time

import lightning
import torch
import transformers

torch.set_num_threads(1)


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        time.sleep(0.02)
        return {"x": torch.ones(4)}


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.layer(x).sum()}

    def training_step(self, batch, _):
        return self.layer(batch["x"]).sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def hugging_face():
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 6, "use_cpu": True}
    options |= {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments("saved", **options)
    transformers.Trainer(Net(), arguments, train_dataset=Rows(12), eval_dataset=Rows(4)).train()


def lightning_fit():
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, **options)
    trainer.fit(Net(), *[torch.utils.data.DataLoader(Rows(count)) for count in (6, 4)])


for function in (hugging_face, lightning_fit):
    thread = threading.Thread(target=function, name=function.__name__)
    thread.start()
    thread.join()
