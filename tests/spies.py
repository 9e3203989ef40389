from nbconv.cpu.runtime.table import Table


def threads_of_each_drive(replace=setattr):
    """A list that gains the number of threads whenever native code is entered."""
    counts, drive = [], Table._drive
    replace(Table, "_drive", lambda table, frame, threads: counts.append(threads) or drive(table, frame, threads))
    return counts
