"""A join, a union, a difference, a group-by and a sort on Dask workers, over offloaded scans."""

import logging

import dask.dataframe as dd
from distributed import Client, WorkerPlugin
from playground import customers, open_playground, orders, print_profile

import lakehouse_offload as lo


class Profiling(WorkerPlugin):
    """A profile sees one process, so each worker keeps its own."""

    def setup(self, worker):
        self.recording = lo.profile()
        worker.offload_profile = self.recording.__enter__()


def run_queries(sales, people):
    def where(condition):
        """Dask shares one read among all filters of a frame, so each gets a frame of its own."""
        frame = lo.to_dask(sales)
        return frame[condition(frame)]

    large = where(lambda order: order.total > 990)
    returned = where(lambda order: (order.status == "returned") & (order.customer < 50))

    joined = large.merge(lo.to_dask(people), on="customer")
    print("join:", (joined.country == "JP").sum().compute(), "large orders from JP")

    either = dd.concat([large[["id"]], returned[["id"]]]).drop_duplicates()
    print("union:", len(either), "orders are large or returned")

    marked = large[["id"]].merge(returned[["id"]], on="id", how="left", indicator=True)
    print("difference:", (marked["_merge"] == "left_only").sum().compute(), "are only large")

    counts = large.groupby("status").id.count().compute()
    print("group-by:", ", ".join(f"{name} {n}" for name, n in sorted(counts.items())))

    ranked = large[["total", "id"]].sort_values(["total", "id"], ascending=False).compute()
    print("sort: the largest are", ranked.id.head(3).tolist())


if __name__ == "__main__":  # each worker process imports this file
    with (
        open_playground() as play,
        Client(
            n_workers=2,
            threads_per_worker=1,
            silence_logs=logging.ERROR,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as client,
    ):
        client.register_plugin(Profiling())
        run_queries(
            play.iceberg_table("shop.orders", orders()),
            play.iceberg_table("shop.customers", customers()),
        )
        print_profile(*client.run(lambda dask_worker: dask_worker.offload_profile).values())
