/* The commands of <rdma/rdma_user_cm.h>. Every address is on the device, and ports are told apart
 * only by their number and family. */
#include "fabric.h"

/* <rdma/rdma_cma.h> has these, and cannot be included beside the kernel's header. */
enum { ADDR_RESOLVED = 0, ROUTE_RESOLVED = 2, CONNECT_REQUEST = 4, CONNECT_RESPONSE = 5, REJECTED = 8,
       ESTABLISHED = 9, DISCONNECTED = 10 };
/* The reasons of InfiniBand's REJ message. */
enum { INVALID_SERVICE_ID = 8, CONSUMER_REJECT = 28 };

/* For tests: where this process has last asked for a connection. */
EXPORTED struct sockaddr_in6 simulated_last_peer;

static struct identifier *new_identifier(struct host *host, struct channel *channel, uint64_t uid)
{
	if (++fabric->identifier_count == MOST_OBJECTS)
		fatal("too many identifiers");
	struct identifier *id = fabric->identifiers[fabric->identifier_count] = shared_zeroes(sizeof *id);
	*id = (struct identifier){ .handle = fabric->identifier_count, .uid = uid, .host = host, .channel = channel };
	return id;
}

/* `said` is the peer's half of the handshake, if any. */
static void tell(struct identifier *id, uint32_t kind, int status, const struct rdma_ucm_conn_param *said)
{
	struct entry *entry = new_entry();

	entry->cm_event = (struct rdma_ucm_event_resp){ .uid = id->uid, .id = id->handle, .event = kind, .status = status };
	if (said) {
		entry->cm_event.ece = id->peer->ece;
		entry->cm_event.param.conn = *said;
		entry->cm_event.param.conn.responder_resources = said->initiator_depth;
		entry->cm_event.param.conn.initiator_depth = said->responder_resources;
	}
	announce(id->channel, entry);
}

static struct identifier **link_to_listener(const struct sockaddr_in6 *address)
{
	struct identifier **link = &fabric->listeners;

	while (*link && ((*link)->local.sin6_port != address->sin6_port || (*link)->local.sin6_family != address->sin6_family))
		link = &(*link)->next_listener;
	return link;
}

static int bind_to(struct identifier *id, struct sockaddr_in6 address)
{
	struct sockaddr_in ipv4;

	if (address.sin6_port && *link_to_listener(&address))
		return EADDRINUSE;
	while (!address.sin6_port || *link_to_listener(&address))
		address.sin6_port = htons(32768 + fabric->ports_given++ % 28000);
	memcpy(&ipv4, &address, sizeof ipv4);
	id->local = address;
	id->has_device = address.sin6_family == AF_INET ? ipv4.sin_addr.s_addr : !IN6_IS_ADDR_UNSPECIFIED(&address.sin6_addr);
	return 0;
}

static void refuse(struct identifier *id, int reason, const struct rdma_ucm_conn_param *said)
{
	tell(id, REJECTED, is_iwarp() ? -ECONNREFUSED : reason, said);
	if (id->peer)
		id->peer->peer = NULL;
	id->peer = NULL;
}

static void request(struct identifier *id, const struct rdma_ucm_conn_param *said)
{
	const struct identifier *listener = *link_to_listener(&id->remote);

	if (getenv("TEST_REJECT_REASON"))
		return refuse(id, atoi(getenv("TEST_REJECT_REASON")), NULL);
	if (!listener)
		return refuse(id, INVALID_SERVICE_ID, NULL);
	id->pair = fabric->pairs[said->qp_num % MOST_OBJECTS];
	simulated_last_peer = id->remote;
	id->peer = new_identifier(listener->host, listener->channel, listener->uid);
	id->peer->local = id->remote;
	id->peer->remote = id->local;
	id->peer->has_device = true;
	id->peer->peer = id;
	tell(id->peer, CONNECT_REQUEST, 0, said);
}

static int accept_request(struct identifier *id, const struct rdma_ucm_accept *command)
{
	if (!id->peer)
		return EINVAL;
	if (!command->conn_param.valid)
		return tell(id->peer, ESTABLISHED, 0, NULL), 0;
	id->uid = command->uid;
	id->ece = command->ece;
	id->pair = fabric->pairs[command->conn_param.qp_num % MOST_OBJECTS];
	id->pair->peer = id->peer->pair;
	id->peer->pair->peer = id->pair;
	id->is_connected = id->peer->is_connected = true;
	tell(id->peer, is_iwarp() ? ESTABLISHED : CONNECT_RESPONSE, 0, &command->conn_param);
	if (is_iwarp())
		tell(id, ESTABLISHED, 0, NULL);
	return 0;
}

static int disconnect(struct identifier *id)
{
	struct identifier *ends[] = { id, id->peer };

	if (!id->is_connected)
		return EINVAL;
	for (int i = 0; i < 2; i++) {
		if (is_iwarp())
			fail_pair(ends[i]->pair);
		tell(ends[i], DISCONNECTED, 0, NULL);
		ends[i]->is_connected = false;
		ends[i]->peer = NULL;
	}
	return 0;
}

/* Takes an identifier's events from its channel, whose descriptor is `fd`, to another or to none. */
static void move_events(struct identifier *id, int fd, struct channel *to)
{
	struct list all = id->channel->events;

	id->channel->events = (struct list){ 0 };
	bool had_any = all.len;
	for (struct entry *entry; (entry = pop(&all));)
		if (entry->cm_event.id != id->handle)
			push(&id->channel->events, entry);
		else if (to)
			announce(to, entry);
		else
			free_entry(entry);
	if (had_any)
		settle(id->channel, fd);
	id->channel = to;
}

static void destroy(struct identifier *id, int fd)
{
	struct identifier **link = link_to_listener(&id->local);

	if (*link == id)
		*link = id->next_listener;
	if (disconnect(id) && id->peer)
		refuse(id->peer, CONSUMER_REJECT, NULL);
	move_events(id, fd, NULL);
	fabric->identifiers[id->handle] = NULL;
}

/* The kernel ends what a process leaves. */
void end_host(struct host *host)
{
	for (unsigned handle = 1; handle <= fabric->identifier_count; handle++)
		if (fabric->identifiers[handle] && fabric->identifiers[handle]->host == host)
			destroy(fabric->identifiers[handle], -1);
	host->is_asleep = host->has_ended = true;
}

__attribute__((destructor)) static void end_process(void)
{
	/* An exit from a signal handler may have interrupted the device. It then counts as a crash. */
	if (!self || is_inside)
		return;
	enter(false);
	end_host(self);
	leave();
}

/* Names the command, and the identifier that it is about. */
#define COMMAND(type) \
	const struct rdma_ucm_##type *command = (const void *)(header + 1); \
	struct identifier *id = fabric->identifiers[command->id % MOST_OBJECTS]; \
	if (!id) \
		return ENOENT; \
	if (id->channel != channel && header->cmd != RDMA_USER_CM_CMD_MIGRATE_ID) \
		return EINVAL

#define RESPOND(...) (memcpy((void *)command->response, &(__VA_ARGS__), MIN(header->out, sizeof(__VA_ARGS__))), 0)

/* Returns an error number. */
int run_command(struct channel *channel, int fd, const struct rdma_ucm_cmd_hdr *header)
{
	switch (header->cmd) {
	case RDMA_USER_CM_CMD_CREATE_ID: {
		const struct rdma_ucm_create_id *command = (const void *)(header + 1);
		return RESPOND(new_identifier(self, channel, command->uid)->handle);
	}
	case RDMA_USER_CM_CMD_GET_EVENT: {
		const struct rdma_ucm_get_event *command = (const void *)(header + 1);
		struct entry *entry = take_event(channel, fd);
		return entry ? free_entry(entry), RESPOND(entry->cm_event) : EAGAIN;
	}
	case RDMA_USER_CM_CMD_DESTROY_ID: {
		COMMAND(destroy_id);
		return destroy(id, fd), 0;
	}
	case RDMA_USER_CM_CMD_MIGRATE_ID: {
		COMMAND(migrate_id);
		return id->channel == channel_at(command->fd) ? move_events(id, command->fd, channel), 0 : EINVAL;
	}
	case RDMA_USER_CM_CMD_SET_OPTION:
		return 0;
	case RDMA_USER_CM_CMD_BIND_IP: {
		COMMAND(bind_ip);
		return bind_to(id, command->addr);
	}
	case RDMA_USER_CM_CMD_LISTEN: {
		COMMAND(listen);
		struct identifier **link = link_to_listener(&id->local);
		return *link ? EADDRINUSE : (*link = id, 0);
	}
	case RDMA_USER_CM_CMD_RESOLVE_IP: {
		COMMAND(resolve_ip);
		struct sockaddr_in6 source = id->remote = command->dst_addr;
		source.sin6_port = 0;
		tell(id, ADDR_RESOLVED, 0, NULL);
		return id->has_device ? 0 : bind_to(id, source);
	}
	case RDMA_USER_CM_CMD_RESOLVE_ROUTE: {
		COMMAND(resolve_route);
		return tell(id, ROUTE_RESOLVED, 0, NULL), 0;
	}
	case RDMA_USER_CM_CMD_QUERY_ROUTE: {
		COMMAND(query);
		return RESPOND((struct rdma_ucm_query_route_resp){
			.node_guid = GUID, .src_addr = id->local, .dst_addr = id->remote, .port_num = id->has_device });
	}
	case RDMA_USER_CM_CMD_INIT_QP_ATTR: {
		COMMAND(init_qp_attr);
		return RESPOND((struct ib_uverbs_qp_attr){ .qp_attr_mask = IBV_QP_STATE, .qp_state = command->qp_state });
	}
	case RDMA_USER_CM_CMD_CONNECT: {
		COMMAND(connect);
		id->ece = command->ece;
		return request(id, &command->conn_param), 0;
	}
	case RDMA_USER_CM_CMD_ACCEPT: {
		COMMAND(accept);
		return accept_request(id, command);
	}
	case RDMA_USER_CM_CMD_REJECT: {
		COMMAND(reject);
		struct rdma_ucm_conn_param said = { .private_data_len = command->private_data_len };
		memcpy(said.private_data, command->private_data, command->private_data_len);
		return id->peer ? refuse(id->peer, CONSUMER_REJECT, &said), 0 : EINVAL;
	}
	case RDMA_USER_CM_CMD_DISCONNECT: {
		COMMAND(disconnect);
		return disconnect(id);
	}
	default:
		return ENOSYS;
	}
}
