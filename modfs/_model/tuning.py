"""Every number that was chosen rather than given by a format or a protocol."""

from __future__ import annotations

from dataclasses import dataclass

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Tuning:
    """A name ends in its unit. Those with none are counts or ratios."""

    # The pool
    workers: int = 256  # This also limits the connections and the requests in flight.
    workers_per_lane: int = 128  # More requests to one server than this would only wait for our CPU.
    urgent_share: float = 1 / 8  # Bulk jobs and prefetch leave this share of a lane to callers who wait.
    descriptor_share: float = 0.5  # Connections may take this share of the process's limit on descriptors.
    address_space_share: float = 0.25  # The workers' stacks may take this share of a limit on address space.
    channels: int = 1024  # A connection remembers the links to so many buckets or hosts.
    poll_seconds: float = 0.1  # A worker that sleeps looks this often at whether it has been cancelled.
    worker_idle_seconds: float = 10.0  # then the thread ends
    exit_seconds: float = 3.0  # for cancelling unfinished uploads, so that a stall cannot hold up exit

    # HTTP
    connection_idle_seconds: float = 4.0  # S3 closes an idle connection after about 5 seconds.
    monitor_seconds: float = 0.005  # Transfers are inspected this often, which is a sixth of a round trip.
    socket_buffer_bytes: int = 256 * KIB  # libcurl's; larger ones measured no faster
    document_bytes: int = 64 * MIB  # the longest listing or other reply that is no file
    document_items: int = 2_000_000  # A page of 5,000 blobs has a fifth as many tags.
    error_bytes: int = 64 * KIB  # the most of an error's text that is kept
    unranged_bytes: int = 8 * MIB  # a server that ignores Range may send this much into RAM
    spool_bytes: int = 64 * GIB  # and this much into a temporary file

    # Retries
    first_pause_seconds: float = 0.05  # doubles with each failure
    longest_pause_seconds: float = 5.0
    unreachable_tries: int = 6  # an address that has never answered is more often wrong than down
    restarts: int = 10  # of a read or a copy whose file keeps changing
    checksum_tries: int = 3  # a third mismatch is hardly the link's
    first_stall_seconds: float = 4.0
    least_stall_seconds: float = 2.0
    stall_factor: float = 4.0
    stall_growth: float = 8.0

    # Hedging
    hedge_samples: int = 4
    hedge_share: float = 0.1
    useless_hedge_share: float = 0.01
    useful_win_rate: float = 0.15
    hedge_burst: int = 16
    least_lateness_seconds: float = 0.025
    slow_body_factor: float = 3.0

    # Throttling
    first_request_limit: int = 32
    least_request_limit: int = 2
    limit_growth: float = 0.04
    calm_limit_growth: float = 0.5
    calm_seconds: float = 1.0

    # The link
    first_latency_seconds: float = 0.03
    first_connection_rate: float = 50 * MIB
    unhindered_rate: float = 32 * MIB
    assumed_connections: float = 8.0
    link_samples: int = 128
    rate_sample_bytes: int = 256 * KIB
    queue_seconds: float = 0.15  # how long a reader's own miss may wait behind guesses on a full link
    link_headroom: float = 1.5  # over what fills the link, so that one which could carry more can show it
    request_seconds: float = 0.08  # of a full request's body, so that its latency is a small part

    # Requests for bytes
    head_bytes: int = 256 * KIB  # fetched by open: most small files whole, for little more than a stat
    head_share: float = 1 / 16  # of the budget, for the heads of all open files
    first_read_bytes: int = MIB  # the same, for a caller who wants the whole file
    least_request_bytes: int = 512 * KIB  # below this, a second request costs more than it saves
    request_bytes: int = 4 * MIB  # the longest for the cache, and the disk tier's segment
    direct_request_bytes: int = 8 * MIB  # for a read that is too large for the cache
    requests_per_read: int = 16  # that a long miss is spread over
    requests_per_call: int = 32  # at once, for one large read or one list of ranges
    merge_gap_bytes: int = 128 * KIB  # between two ranges, it costs less than another request
    single_request_bytes: int = 256 * MIB  # the largest that ends a chase after a changing file

    # Memory
    reader_buffer_bytes: int = 16 * KIB  # large for tiny reads, small for random ones
    writer_buffer_bytes: int = 64 * KIB
    piece_bytes: int = MIB  # that a copy or a writer hands on at a time
    slab_bytes: int = 64 * KIB  # buffers from this size on are reused, which malloc does badly across threads
    spare_bytes: int = 32 * MIB  # of such buffers that a process keeps
    spare_buffers: int = 32  # each is looked at for every new one
    entry_bytes: int = 2 * KIB  # the bookkeeping of one cached range, which bounds their number
    trusted_files: int = 250_000  # whose versions a prefix with a metadata_ttl remembers
    cached_read_share: float = 0.5  # of the budget; a longer read would push out too much, and skips it

    # Reading ahead in a stream
    window_bytes: int = 96 * MIB  # fills 1 GiB/s at a cloud's latency
    short_window_bytes: int = 32 * MIB  # up to here, it is twice what may be in flight
    window_share: float = 0.375  # of the budget for all streams, so that guesses are read before eviction
    prefetches_in_flight: int = 64
    streams_per_file: int = 16
    stream_proof_bytes: int = 128 * KIB  # of progress, before a stream is believed
    scan_proof_bytes: int = 512 * KIB  # from byte 0, which is past any header
    growth: int = 4  # the window, as a multiple of the progress so far
    growth_from_start: int = 16  # a read from byte 0 usually goes to the end
    growth_of_scan: int = 64
    kept_behind_bytes: int = 4 * MIB  # by a scan of a file that is larger than the budget
    idle_stream_reports: int = 64  # by other streams, after which a silent one loses its share

    # Reading ahead across files
    listed_files: int = 100_000  # whose names are remembered
    listed_seconds: float = 60.0  # after which so many give way to a new listing
    series_kinds: int = 16  # extensions that are followed
    series_least_files: int = 2  # ahead of the reader. It doubles whenever the reader has to wait
    series_files: int = 64
    series_credit_bytes: int = MIB  # that may be wasted, and then
    waste_share: float = 0.5  # of what is read
    series_whole_share: float = 0.75  # of a file, from which the next ones are fetched whole

    # Random reads
    huge_file_bytes: int = 64 * MIB  # and over half the budget
    lone_misses: int = 4  # in a huge file, before small reads stop taking whole blocks
    promotion_misses: int = 3  # before the whole file is considered
    promotion_share: float = 0.875  # of the budget, for files that are fetched whole
    promotion_eagerness: float = 4.0  # more misses are likely to follow, and the reader works on meanwhile
    row_group_disorder: int = 16  # how far out of step a Parquet reader's threads may be

    # The disk tier
    claim_seconds: float = 2.0  # with another process that holds a claim and delivers nothing
    ledger_seconds: float = 1.0  # with one that holds the ledger
    distrust_seconds: float = 10.0  # a stopped process holds many, so they are then ignored for this long
    disk_poll_seconds: float = 0.004
    probation_share: float = 0.05
    disk_unused_seconds: float = 86_400.0
    prune_seconds: float = 1.0  # between a BlockCache's looks for stale files

    # Many files
    fsspec_listing_seconds: float = 5.0  # for which the fsspec adapter answers from its own listings
    files_at_once: int = 64
    least_files_at_once: int = 32
    file_cpu_seconds: float = 0.0004  # that a small file costs us
    files_ahead: int = 256  # small files may overtake a slow one, so that it leaves no connection idle
    bytes_ahead: int = 64 * MIB  # that read_many holds of small files, and again of large ones
    large_file_bytes: int = 4 * MIB  # has parallel requests, and their memory, of its own
    large_files_at_once: int = 4
    uncached_at_once: int = 8  # for local files, where threads add little
    executor_tasks: int = 1024  # handed to a caller's executor at a time
    clock_tick_seconds: float = 0.02  # the longest for which a file system's clock stands still
    coarse_clock_seconds: float = 2.0  # the same for one that keeps whole seconds, as FAT and SFTP do
    sync_record_seconds: float = 90 * 86_400.0  # after which sync forgets a pair of folders that is unused
    listing_batch: int = 1000  # entries that a worker takes from a plugin's iterator
    keys_per_listing: int = 200  # in a folder, on average, for which a request of its own pays
    keys_ahead: int = 5000  # of each folder that is listed ahead of its reader
    delete_batch: int = 1000  # the most that S3 takes

    # Uploads
    upload_bytes: int = 112 * MIB  # of parts in flight
    all_uploads_bytes: int = 384 * MIB
    late_part_factor: float = 2.0
    upload_parts: int = 16
    parts_per_doubling: int = 750  # from 8 MiB, 10,000 parts then hold 18 TiB
    resumed_bytes: int = 8 * MIB
    abort_seconds: float = 2.0  # that an abort waits for the store. The clean-up then goes on behind


TUNING = Tuning()
