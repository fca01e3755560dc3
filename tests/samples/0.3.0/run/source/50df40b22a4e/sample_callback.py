from hyperlaunch import Callback


class Total(Callback):
    total = 0.0

    def after_step(self, number, result, lr):
        self.total += result.loss.item()
        self.training.log(total=self.total)

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state
