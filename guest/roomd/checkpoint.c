/* roomd's part in saving and restoring a room that has a kernel of its own.
 *
 * Between a FREEZE frame and a THAW frame roomd sends nothing, so no frame is in flight and the
 * host can save the kernel. A restored room wakes up in that same state. */
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "roomd.h"

bool is_frozen;
static int vm_daemon = -1; /* a socket to guest/boot/fuse.c, which must freeze and thaw too */

/* In a VM, guest/boot passes that socket as stdout. */
int connect_vm_daemon(void) {
    struct stat output;
    if (fstat(1, &output)) return -1;
    if (!S_ISSOCK(output.st_mode)) return 0;
    vm_daemon = dup(1);
    return vm_daemon < 0 ? -1 : 0;
}

/* The host that restored the room knows none of its streams. Commands are announced to it, and
 * relays and file calls end. */
static void reset_streams(void) {
    close_listeners();
    for (struct stream *stream = streams; stream; stream = stream->next) {
        if (stream->reported) continue;
        stream->credit = WINDOW;
        stream->sync_wanted = false;
        if (!stream->pid) {
            close_relay(stream);
            close_slot(&stream->input);
            stream->reported = true;
        } else if (stream->is_builtin) {
            if (!stream->exited) kill(stream->pid, SIGKILL);
            stream->reported = true;
        } else {
            send_word(stream->id, RESTORED, (uint32_t)stream->pending_size);
        }
    }
    forget_disk_report();
}

/* The frame's argument is 1 in the first FREEZE after a restore. */
void freeze_or_thaw(const struct frame *frame) {
    char done;
    is_frozen = frame->kind == FREEZE;
    if (frame->argument) reset_streams();
    if (vm_daemon >= 0 && (write(vm_daemon, frame->payload, frame->size) < 1 || read(vm_daemon, &done, 1) < 1))
        _exit(EXIT_FAILED);
    send_word(0, SYNC, 0);
}
