"""The trainer with an audit in every step, which no budget would allow."""

import trainer
from regrow.training.health.audits import Auditor


def main(text):
    Auditor.begin = lambda *_, **__: True
    trainer.main(text)
