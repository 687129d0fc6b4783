/* The room's DNS server. It asks the host for the address of each name, and passes no query on.
 *
 * The host gets only the name as text, in a LOOKUP frame whose argument is a slot of `queries`. It
 * answers with a LOOKUP frame for that slot, which holds an IPv4 address, or nothing if there is none.
 * Addresses are remembered for a second or two, or until a LOOKUP frame for the slot FORGET. */
#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#include "roomd.h"

enum { ADDRESS = 0x7F00000B /* 127.0.0.11, as in Docker */, PORT = 53, SLOTS = 32, SECONDS_TO_LIVE = 5 };
enum { HEADER = 12, MAX_LABEL = 63, MAX_NAME = 255, TYPE_AND_CLASS = 4, RECORD = 16 };
enum { FORGET = 255, REMEMBERED = 8 };
enum { NO_ERROR = 0, NO_SUCH_NAME = 3 };

static struct query {
    enum { FREE, UNSENT, SENT } state;
    struct sockaddr_in client;
    size_t size; /* of the header and the question */
    unsigned char message[HEADER + MAX_NAME + TYPE_AND_CLASS + RECORD];
} queries[SLOTS];
static struct answer {
    time_t time;
    unsigned char question[MAX_NAME + TYPE_AND_CLASS];
    char address[4];
} answers[REMEMBERED];
static int server = -1;
static int waiting; /* slots that are not free */

int start_resolver(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT), .sin_addr = {htonl(ADDRESS)}};
    server = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* The option lets a DNS server of the room's own listen on 0.0.0.0. */
    if (server < 0 || setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int))) return -1;
    if (!bind(server, (void *)&address, sizeof address)) return 0;
    /* Where the kernel keeps port 53 from roomd, the room still runs, and each lookup fails at once. */
    close_slot(&server);
    return errno == EACCES ? 0 : -1;
}

/* A restored room stays paused until its doors are open, and so do its lookups. */
int resolver_to_poll(void) { return waiting < SLOTS && !is_paused() ? server : -1; }

/* Returns the size of the header and the one question, or 0 if the message is no such query. */
static size_t measure(const unsigned char *message, size_t size) {
    if (size <= HEADER || message[2] & 0xF8 || message[4] != 0 || message[5] != 1) return 0;
    size_t end = HEADER;
    while (end < size && message[end] && message[end] <= MAX_LABEL) end += 1 + message[end];
    if (end + 1 + TYPE_AND_CLASS > size || message[end] || end - HEADER >= MAX_NAME) return 0;
    return end + 1 + TYPE_AND_CLASS;
}

static void reply(struct query *query, int code, const char *address) {
    static const unsigned char record[] = {0xC0, HEADER, 0, 1, 0, 1, 0, 0, 0, SECONDS_TO_LIVE, 0, 4};
    unsigned char *message = query->message;
    message[2] = 0x84 | (message[2] & 1);      /* an authoritative response, with the query's recursion bit */
    message[3] = (unsigned char)(0x80 | code); /* clients skip a server that offers no recursion */
    memset(message + 6, 0, 6);
    message[7] = address != NULL;
    if (address) memcpy(mempcpy(message + query->size, record, sizeof record), address, 4);
    sendto(server, message, query->size + (address ? RECORD : 0), 0, (void *)&query->client, sizeof query->client);
}

static void ask_host(struct query *query) {
    char name[MAX_NAME];
    size_t size = query->size - HEADER - TYPE_AND_CLASS - 1;
    memcpy(name, query->message + HEADER, size);
    for (size_t at = 0; at < size; at += 1 + query->message[HEADER + at]) name[at] = '.';
    send_frame(0, LOOKUP, (int)(query - queries), name + 1, size ? size - 1 : 0, -1);
    query->state = SENT;
}

static time_t seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec;
}

static void remember(const struct query *query, const char *address) {
    static unsigned count;
    struct answer *answer = &answers[count++ % REMEMBERED];
    answer->time = seconds();
    memcpy(answer->question, query->message + HEADER, query->size - HEADER);
    memcpy(answer->address, address, 4);
}

/* A question ends in a label of no length, so none is the beginning of another. */
static const char *recall(const struct query *query) {
    for (struct answer *answer = answers; answer < answers + REMEMBERED; answer++)
        if (!memcmp(answer->question, query->message + HEADER, query->size - HEADER) && seconds() - answer->time < 2)
            return answer->address;
    return NULL;
}

void receive_query(void) {
    struct query *query = queries;
    while (query->state != FREE) query++;
    socklen_t length = sizeof query->client;
    ssize_t size = recvfrom(server, query->message, sizeof query->message, 0, (void *)&query->client, &length);
    if (size < 0 || !(query->size = measure(query->message, (size_t)size))) return;
    /* Names have only A records. Clients ask for AAAA or SRV beside one, and that is no denial. */
    if (memcmp(query->message + query->size - TYPE_AND_CLASS, "\0\1\0\1", TYPE_AND_CLASS))
        return reply(query, NO_ERROR, NULL);
    const char *address = recall(query);
    if (address) return reply(query, NO_ERROR, address);
    waiting++;
    ask_host(query);
}

void answer_query(const struct frame *frame) {
    if (frame->argument == FORGET) memset(answers, 0, sizeof answers);
    if (frame->argument >= SLOTS || queries[frame->argument].state != SENT) return;
    struct query *query = &queries[frame->argument];
    const char *address = frame->size == 4 ? frame->payload : NULL;
    reply(query, address ? NO_ERROR : NO_SUCH_NAME, address);
    if (address) remember(query, address);
    query->state = FREE;
    waiting--;
}

void reset_resolver(void) {
    memset(answers, 0, sizeof answers);
    for (int i = 0; i < SLOTS; i++)
        if (queries[i].state == SENT) queries[i].state = UNSENT;
}

void resend_queries(void) {
    for (int i = 0; waiting && i < SLOTS; i++)
        if (queries[i].state == UNSENT) ask_host(&queries[i]);
}
