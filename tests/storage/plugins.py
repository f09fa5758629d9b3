import torch


class FailsWhenScoring(torch.nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        if not self.training:
            outputs[5:] = torch.nan
        return outputs
