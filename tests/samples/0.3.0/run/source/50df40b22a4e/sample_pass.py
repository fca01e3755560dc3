from hyperlaunch import GraphPass


class Nothing(GraphPass):
    name = "nothing"

    def run(self, step):
        return "nothing"
