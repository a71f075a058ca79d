"""A cost model: a random forest over sums of the plan's graph, each node weighted by how often it runs.

loopwright compare softmax_float32_8192x3072 --strategies beam --models examples/own_model.py:GraphForest,learned
"""

import numpy as np
from sklearn.ensemble import RandomForestRegressor

import loopwright as lw


class GraphForest(lw.CostModel):
    @staticmethod
    def describe(schedule):
        graph, turns, nodes, moved = schedule.graph(), {}, 0, np.zeros(4)
        for name, node in graph.nodes(data=True):  # a loop comes before what it contains
            outer = [turns[source] for source, _, contains in graph.in_edges(name, data="contains") if contains]
            turns[name] = (outer[0] if outer else 1) * max(node["extent"], 1)
            nodes += turns[name] * np.array(list(node.values()))
        for source, target, edge in graph.edges(data=True):
            buffer, user = (source, target) if edge["reads"] else (target, source)
            if graph.nodes[buffer]["memory_input"] or graph.nodes[buffer]["memory_output"]:
                moved += turns[user] * np.array([edge["reads"], edge["writes"], edge["width"], edge["guards"]])
        return np.log1p([*nodes, *moved])

    def fit(self, workloads):
        rows = [row for workload in workloads for row in workload.descriptions]
        times = np.concatenate([workload.times_us for workload in workloads])
        self.forest = RandomForestRegressor(20, min_samples_leaf=3, max_features=0.3, random_state=0)
        self.forest.fit(rows, np.log(times))

    def predict(self, descriptions):
        return np.exp(self.forest.predict(descriptions))
