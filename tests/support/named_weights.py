"""Arrays in memory, as the weights of a list of operations."""


class NamedWeights(dict):
    def shape(self, name):
        return self[name].shape

    def read_rows(self, name, rows):
        return self[name][rows.start : rows.stop]
