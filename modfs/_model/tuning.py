"""The numbers that we chose, as opposed to those that a format or a protocol fixes.

The numbers are grouped by the mechanism that uses them, and each has its reason above it. A name ends in its
unit, where ``share`` is a fraction and ``rate`` is bytes a second. Any other is a count or a factor.
Users cannot set these numbers. The settings that users can change are in ``settings``.
"""

from __future__ import annotations

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


# As a dataclass, this would add 12 ms to the start of every process.
class Tuning:
    # ---- Connections and threads

    #: At a cloud's latency, more requests than this to one server would only wait for our own CPU.
    requests_per_server: int = 256
    #: With this many connections, a few stuck servers leave enough for another to run at full speed.
    connections: int = 4 * requests_per_server
    #: More threads than this for one server would only fight for the GIL.
    workers_per_server: int = 128
    workers: int = 2 * workers_per_server
    #: This many threads keep a disk busy.
    chores_at_once: int = 8
    #: Work that can do without a thread of its own leaves this much of the pool to work that cannot.
    reserved_share: float = 1 / 4
    #: Under a limit on descriptors or on address space, modfs takes about half and leaves the rest. A
    #: transfer on a worker needs two descriptors besides its socket.
    connection_descriptor_share: float = 3 / 8
    worker_descriptor_share: float = 1 / 16
    address_space_share: float = 1 / 4
    #: An idle worker's thread ends after this long, which outlasts the pause between two training steps.
    worker_idle_seconds: float = 10.0
    #: While our threads are at work, garbage is looked for this often, which no program can outrun by much.
    collection_seconds: float = 0.05
    #: Collections take this much of the time, unless this many new objects have piled up.
    collection_share: float = 1 / 50
    uncollected_objects: int = 100_000
    #: A waiting caller looks for signals this often, so that Ctrl-C seems to act at once. See ``Signal``.
    signal_seconds: float = 0.1
    #: A copy of many files reports its bytes this often.
    progress_seconds: float = 0.1
    #: An abort waits ``abort_seconds`` for the store to delete an upload's parts. A process that is exiting
    #: waits ``exit_seconds`` for the same thing.
    abort_seconds: float = 2.0
    exit_seconds: float = abort_seconds + 1

    # ---- HTTP

    #: S3 closes an idle connection after about 5 seconds, and a request sent just then would fail.
    connection_idle_seconds: float = 4.0
    #: From this size on, a body costs more than the switch to a worker does.
    large_body_bytes: int = MIB
    #: An idle connection keeps a buffer of up to this size for its next reply.
    idle_buffer_bytes: int = 128 * KIB
    #: A late transfer is inspected this often, which adds little to a round trip when one has to be hedged.
    watch_seconds: float = 0.005
    #: Larger buffers in libcurl measured no faster.
    socket_buffer_bytes: int = 256 * KIB
    #: A listing may have this many bytes and items. Azure's longest page, 5,000 blobs full of metadata, just
    #: fits.
    document_bytes: int = 64 * MIB
    document_items: int = 2_000_000
    #: An error's text is cut off here.
    error_bytes: int = 64 * KIB
    #: A server that ignores Range may send ``unranged_bytes`` into RAM, or ``spool_bytes`` into a temporary
    #: file.
    unranged_bytes: int = 8 * MIB
    spool_bytes: int = 64 * GIB
    #: Estimates are kept for this many buckets or hosts, since a crawler may visit any number.
    channels: int = 1024

    # ---- Retries

    #: The pause before a retry starts at about a round trip, and doubles with each failure.
    first_pause_seconds: float = 0.05
    longest_pause_seconds: float = 100 * first_pause_seconds
    #: An address that has never answered is more often wrong than down, so it gets only this many tries,
    #: which take about a second.
    unreachable_tries: int = 6
    #: A read or a copy starts again this many times if its file keeps changing.
    restarts: int = 10
    #: If the checksum is wrong three times, the network is unlikely to be the cause.
    checksum_tries: int = 3
    #: A silent read is sent again after ``stall_factor`` times the wait for the slowest recent reply, but
    #: never sooner than ``least_stall_seconds``.
    stall_factor: float = 4.0
    least_stall_seconds: float = 2.0
    #: Until a first reply has been timed, a silent read is sent again after this long.
    first_stall_seconds: float = 2 * least_stall_seconds
    #: Each further try waits this many times longer, as a second stall is less likely to be the connection's.
    stall_growth: float = 8.0

    # ---- Hedging

    #: This many replies, or parts of an upload, must have been timed before any can be called late.
    hedge_samples: int = 4
    #: The slowest tenth of the requests may be hedged. "The Tail at Scale" finds most of the gain there.
    hedge_share: float = 0.1
    #: If less than ``useful_win_share`` of the hedges win, the delays are not tail latency. Only
    #: ``useless_hedge_share`` of the requests may then be hedged.
    useful_win_share: float = 0.15
    useless_hedge_share: float = hedge_share / 10
    #: Credit for this many hedges can be saved up, which covers the slow end of a batch.
    hedge_burst: int = 16
    #: Our own threads can delay a reply by this much, so a shorter delay never counts as late.
    least_lateness_seconds: float = 0.025
    #: A body is slow at a third of the typical rate. Connections differ by less than that on a sound network.
    slow_body_factor: float = 3.0
    #: A part of an upload is late at twice the usual time, since a new try then ends no later.
    late_part_factor: float = 2.0

    # ---- Throttling

    #: After a first refusal the limit on requests starts from at least this, and it never falls below two.
    first_request_limit: int = 32
    least_request_limit: int = 2
    #: Each success adds this to the limit. A refusal takes 1, so about 4% of the requests are refused.
    limit_growth: float = 0.04
    #: After this long with no refusal, the limit grows by half in each round trip.
    calm_seconds: float = 1.0
    calm_limit_growth: float = 0.5
    #: After this long with no refusal the limit is lifted, so that it does not slow a later burst.
    throttle_memory_seconds: float = 10 * calm_seconds

    # ---- Estimates of the network

    #: The estimates start from the published figures for S3.
    first_latency_seconds: float = 0.03
    first_connection_rate: float = 50 * MIB
    #: If one connection reaches ``unhindered_rate``, we assume that the link can carry
    #: ``assumed_connections`` of them, until measurements show otherwise.
    unhindered_rate: float = 32 * MIB
    assumed_connections: float = 8.0
    #: This many recent replies give a steady percentile, and still follow a change within a few batches.
    link_samples: int = 128
    #: Prefetch on a full link may delay a reader's own request by this long.
    queue_seconds: float = 0.15
    #: We keep this multiple of the estimated need in flight, so that we notice if the link has more
    #: bandwidth.
    link_headroom: float = 1.5

    # ---- The size of requests

    #: ``open`` asks for this much. It brings most small files whole, in little more time than a stat takes.
    head_bytes: int = 256 * KIB
    #: The first requests of all the open files may take this much of the cache.
    head_share: float = 1 / 16
    #: A body shorter than ``head_bytes`` says nothing about the network's rate.
    rate_sample_bytes: int = head_bytes
    #: Two ranges this close are fetched as one, since the gap costs less than a request.
    merge_gap_bytes: int = head_bytes // 2
    #: Below this, to split a request costs more than it saves.
    least_request_bytes: int = 2 * head_bytes
    #: A caller who wants a whole file asks for this much first, and for the rest in parallel.
    first_read_bytes: int = 4 * head_bytes
    #: A request should spend this long on its body, so that its latency is a small part.
    request_seconds: float = 0.08
    #: At S3's rate, ``request_seconds`` gives this size. No request for a range is longer.
    request_bytes: int = 4 * MIB
    #: The exception is a file that keeps changing. A single request always sees one version, so such a file
    #: is read in one request of up to this size.
    single_request_bytes: int = 256 * MIB
    #: A long read is spread over this many requests, and one call keeps twice as many in flight.
    requests_per_read: int = 16
    requests_per_call: int = 2 * requests_per_read

    # ---- Memory

    #: A reader's buffer makes tiny reads cheap, and is small enough not to slow random ones.
    reader_buffer_bytes: int = 16 * KIB
    writer_buffer_bytes: int = 4 * reader_buffer_bytes
    #: A copy or a writer hands on this much at a time, which makes the cost of each step negligible.
    piece_bytes: int = MIB
    #: We reuse buffers of this size and more, since malloc does that badly across threads.
    slab_bytes: int = 64 * KIB
    #: A process keeps at most this many bytes of spare buffers. Their number is limited too, since each
    #: allocation searches through them all.
    spare_bytes: int = 8 * request_bytes
    spare_buffers: int = 32
    #: The bookkeeping of one cached range takes about this much, which limits the number of tiny ones.
    entry_bytes: int = 2 * KIB
    #: A read of more than this much of the cache would push out too much, and so bypasses it.
    cached_read_share: float = 1 / 2
    #: A prefix with a metadata_ttl remembers the versions of this many files.
    trusted_files: int = 250_000

    # ---- Prefetch for a sequential reader

    #: A prefetch window of this size sustains 1 GiB/s at a cloud's latency.
    window_bytes: int = 96 * MIB
    #: Up to this size the window is twice what is in flight, so that prefetch goes on while the reader
    #: pauses.
    short_window_bytes: int = window_bytes // 3
    #: All windows together take this much of the cache, so that their bytes are read before they are evicted.
    window_share: float = 3 / 8
    #: Prefetch takes at most half of a server's threads, so that a reader's own request finds a free one.
    prefetches_in_flight: int = workers_per_server // 2
    #: This many sequential streams are tracked in one file, such as one for each thread or column.
    streams_per_file: int = 16
    #: A reader counts as sequential after ``stream_proof_bytes``. It counts as scanning the file after
    #: ``scan_proof_bytes``, which takes it past any header.
    stream_proof_bytes: int = head_bytes // 2
    scan_proof_bytes: int = 2 * head_bytes
    #: The window is this multiple of what has been read. A read from byte 0 usually goes on, and gets more.
    growth: int = 4
    growth_from_start: int = growth**2
    growth_of_scan: int = growth**3
    #: A scan of a file that is larger than the cache keeps this much behind it, for a short step back.
    kept_behind_bytes: int = request_bytes
    #: Streams share the windows' budget equally. One counts as idle, and loses its share, once the others
    #: have each moved their window about this many times and it has not moved at all.
    idle_stream_moves: int = 64

    # ---- Prefetch for a reader who jumps about

    #: This many misses count as a pattern. Only then do we consider prefetching the whole file, unless at
    #: most ``first_read_bytes`` of it are missing.
    promotion_misses: int = 3
    #: The whole file is fetched once the misses have taken a quarter of the time that the whole download
    #: would take, since more misses are likely to follow.
    promotion_eagerness: float = 4.0
    #: Files that are fetched whole may fill this much of the cache.
    promotion_share: float = 7 / 8
    #: Once a file over ``huge_file_bytes`` has had ``lone_misses`` misses far apart, a small read no longer
    #: fetches its whole block.
    huge_file_bytes: int = 64 * MIB
    lone_misses: int = promotion_misses + 1
    #: A longer Parquet footer would take over a third of a second to parse, and gets no predictions.
    parquet_footer_bytes: int = 2 * MIB
    #: A Parquet file's first request is for this much of its end, which is what pyarrow reads first.
    parquet_tail_bytes: int = 64 * KIB
    #: A job that tunes fsspec to blocks smaller than this wants only parts of its files.
    frugal_block_bytes: int = MIB
    #: The threads of a Parquet reader may be this many row groups out of step.
    row_group_disorder: int = 16

    # ---- Prefetch across the files of a listing

    #: This many listed files are remembered. Once the table has been full for this long, a new listing
    #: replaces it.
    listed_files: int = 100_000
    listed_seconds: float = 60.0
    #: Files are tracked separately for each extension, up to this many extensions.
    followed_extensions: int = 16
    #: Prefetch runs this many files ahead. The number doubles whenever the reader has had to wait.
    least_files_ahead: int = 2
    most_files_ahead: int = prefetches_in_flight
    #: Wrong predictions may waste ``waste_credit_bytes``, plus ``waste_share`` of what the job really reads.
    waste_credit_bytes: int = first_read_bytes
    waste_share: float = 1 / 2
    #: If a job reads this much of each file, the next ones are fetched whole.
    whole_file_share: float = 3 / 4

    # ---- The disk cache

    #: We wait this long for another process that has claimed a block or the ledger, and poll this often.
    claim_seconds: float = 2.0
    ledger_seconds: float = claim_seconds / 2
    disk_poll_seconds: float = 0.004
    #: A stopped process may hold many locks. So after one wait has timed out, we stop waiting for locks for
    #: this long.
    distrust_seconds: float = 5 * claim_seconds
    #: A scan of fewer segments takes under 0.1 s, and so may be done in the course of a read.
    quickly_scanned_segments: int = 5000
    #: New segments get this share of a full cache. A larger share would keep less of a large data set cached.
    probation_share: float = 1 / 20
    #: Few epochs take a day, so a segment that has gone unread for that long is no longer in use.
    disk_unused_seconds: float = 86_400.0

    # ---- Uploads and downloads

    #: One upload keeps at most this many parts and this many bytes in flight, which sustains 1 GiB/s.
    upload_parts: int = 16
    upload_bytes: int = 112 * MIB
    #: All the uploads of a process share this much, half for parts in flight and half for those being filled.
    all_uploads_bytes: int = 384 * MIB
    #: The part size doubles after this many parts. From 8 MiB, the 10,000 parts that a store allows then hold
    #: over 10 TiB.
    parts_per_doubling: int = 750
    #: A smaller download is over too soon to be worth a named file from which it could resume.
    resumed_bytes: int = 2 * request_bytes

    # ---- Many files

    #: A call works on this many remote files at a time. A copy spends half its time at each end, so it takes
    #: twice as many. More measured no faster, as our CPU is then the limit.
    files_at_once: int = 64
    copies_at_once: int = 2 * files_at_once
    #: Threads add little on a local disk, so an uncached store handles fewer files at a time.
    uncached_at_once: int = files_at_once // 8
    #: One worker takes local files in runs of up to this many, until the process has idled this much longer
    #: than it has worked.
    run_length: int = 32
    lone_work_seconds: float = 0.02
    #: A file of several requests is parallel in itself, so only a few of those go at a time.
    large_file_bytes: int = request_bytes
    large_files_at_once: int = 4
    #: read_many keeps a request in flight for each ``file_seconds`` of latency, which is twice a small file's
    #: CPU time. It uses more connections only if each will serve ``files_per_connection``.
    file_seconds: float = 0.0004
    files_per_connection: int = 10
    least_files_at_once: int = files_at_once // 2
    #: read_many holds up to this many results and bytes, so that the files after a slow one need not wait for
    #: it.
    files_ahead: int = 4 * files_at_once
    results_ahead_bytes: int = files_at_once * first_read_bytes
    #: A caller's executor is given this many tasks at a time, which keeps a cluster busy.
    executor_tasks: int = 1024
    #: S3 lists and deletes at most this many keys in one request.
    listing_batch: int = 1000
    delete_batch: int = listing_batch
    #: A batch of local deletes is short, because it runs to its end after an interrupt, and holds a lock.
    inline_delete_batch: int = 16
    #: A listing is cheaper than a stat of each name if it has at most this many keys for each.
    listed_keys_per_stat: int = 16
    #: A listing is split into ranges once it has had this many pages, so that a short one costs nothing more.
    pages_before_ranges: int = 3
    #: A range wastes about a page at its end, so the shortest is meant to have this many.
    range_pages: int = 4
    #: One range is cut in at most this many places at a time, each twice as far away as the last.
    cuts_at_once: int = 6
    #: The ranges run this many pages ahead of their reader.
    pages_ahead: int = 64
    #: The fsspec adapter answers from its own listings for this long.
    fsspec_listing_seconds: float = 5.0
    #: It keeps this many files of one call's listings, since the others would expire before their turn.
    fsspec_listed_files: int = 50_000

    # ---- sync

    #: A file system's timestamps advance at least this often. Those of FAT and SFTP count whole seconds.
    clock_tick_seconds: float = 0.02
    coarse_clock_seconds: float = 2.0
    #: Linux saves a changed page within 35 seconds, and the next write to that page sets the file's times.
    settling_seconds: float = 60.0
    #: Runs with a filter keep the records that they did not need, until there are this many.
    partial_sync_records: int = 4_000_000
    #: The records of a pair of folders are deleted once they have gone unused for 90 days.
    sync_record_seconds: float = 90 * 86_400.0


TUNING = Tuning()
