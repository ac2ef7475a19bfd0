"""Chooses the files and row groups that a reduction has to read, and their order."""

from collections.abc import Iterable, Iterator

from lakehouse_offload.model.predicate import FALSE, TRUE
from lakehouse_offload.model.statistics import simplify
from lakehouse_offload.scan.plan.footer import RowGroup
from lakehouse_offload.scan.plan.planning import FilePlan, LiveFile, file_bounds
from lakehouse_offload.scan.profiling import Recorder
from lakehouse_offload.scan.reduce.reduction import Reduction


def files_to_read(
    reduction: Reduction, files: Iterable[LiveFile], recorder: Recorder
) -> Iterator[LiveFile]:
    for file in reduction.ordered(list(files), lambda file: file_bounds(file.task)):
        task, bounds_of = file.task, file_bounds(file.task)
        is_whole = file.predicate == TRUE and not task.load_deletes
        if simplify(reduction.cutoff, bounds_of) == FALSE:
            recorder.add(files_pruned=1)
        elif is_whole and task.row_count and reduction.answer(bounds_of, task.row_count):
            recorder.add(files_answered=1)
        else:
            yield file


def row_groups_to_read(
    reduction: Reduction, plan: FilePlan, recorder: Recorder
) -> Iterator[RowGroup]:
    for group in reduction.ordered(plan.parquet.row_groups, plan.bounds_in):
        may_answer = group.row_count and plan.keeps_all(group)
        if may_answer and reduction.answer(plan.bounds_in(group), group.row_count):
            recorder.add(row_groups_pruned=1)
        else:
            yield group
