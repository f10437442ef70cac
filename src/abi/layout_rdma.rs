//! The kernel's structures for the RDMA connection manager and for a doorbell, checked like those
//! of `layout.rs`.

use super::Layout;

/// `struct sockaddr_in6`, or a `struct sockaddr_in` and zeros.
pub type Address = [u32; 7];
pub const MAX_PRIVATE_DATA: usize = 256;

c_types! {
    struct Header = "struct rdma_ucm_cmd_hdr" {
        cmd: u32,
        r#in: u16,
        out: u16,
    }
    struct CreateId = "struct rdma_ucm_create_id" {
        uid: u64,
        response: u64,
        ps: u16,
        qp_type: u8,
        reserved: [u8; 5],
    }
    struct DestroyId = "struct rdma_ucm_destroy_id" {
        response: u64,
        id: u32,
        reserved: u32,
    }
    struct MigrateId = "struct rdma_ucm_migrate_id" {
        response: u64,
        id: u32,
        fd: u32,
    }
    struct SetOption = "struct rdma_ucm_set_option" {
        optval: u64,
        id: u32,
        level: u32,
        optname: u32,
        optlen: u32,
    }
    struct BindIp = "struct rdma_ucm_bind_ip" {
        response: u64,
        addr: Address,
        id: u32,
    }
    struct Listen = "struct rdma_ucm_listen" {
        id: u32,
        backlog: u32,
    }
    struct ResolveIp = "struct rdma_ucm_resolve_ip" {
        src_addr: Address,
        dst_addr: Address,
        id: u32,
        timeout_ms: u32,
    }
    struct ResolveRoute = "struct rdma_ucm_resolve_route" {
        id: u32,
        timeout_ms: u32,
    }
    struct Query = "struct rdma_ucm_query" {
        response: u64,
        id: u32,
        option: u32,
    }
    struct Route = "struct rdma_ucm_query_route_resp" {
        node_guid: u64,
        ib_route: [[u32; 16]; 2],
        src_addr: Address,
        dst_addr: Address,
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }
    struct ConnParam = "struct rdma_ucm_conn_param" {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; MAX_PRIVATE_DATA],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }
    struct Connect = "struct rdma_ucm_connect" {
        conn_param: ConnParam,
        id: u32,
        reserved: u32,
        ece: [u32; 2],
    }
    struct Accept = "struct rdma_ucm_accept" {
        uid: u64,
        conn_param: ConnParam,
        id: u32,
        reserved: u32,
        ece: [u32; 2],
    }
    struct Reject = "struct rdma_ucm_reject" {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; MAX_PRIVATE_DATA],
    }
    struct Disconnect = "struct rdma_ucm_disconnect" {
        id: u32,
    }
    struct GetEvent = "struct rdma_ucm_get_event" {
        response: u64,
    }
    union EventParam = "__typeof__(((struct rdma_ucm_event_resp *)0)->param)" {
        conn: ConnParam,
        ud: [u32; 76],
    }
    struct Event = "struct rdma_ucm_event_resp" {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: EventParam,
        reserved: u32,
        ece: [u32; 2],
    }
    struct InitQpAttr = "struct rdma_ucm_init_qp_attr" {
        response: u64,
        id: u32,
        qp_state: u32,
    }
    struct QpAttr = "struct ib_uverbs_qp_attr" {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: [u32; 8],
        alt_ah_attr: [u32; 8],
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }
    struct PostSend = "struct ib_uverbs_post_send" {
        response: u64,
        qp_handle: u32,
        wr_count: u32,
        sge_count: u32,
        wqe_size: u32,
    }
    struct IoctlHeader = "struct ib_uverbs_ioctl_hdr" {
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32,
        reserved2: u32,
    }
    struct IoctlAttribute = "struct ib_uverbs_attr" {
        attr_id: u16,
        len: u16,
        flags: u16,
        attr_data: u16,
        data: u64,
    }
}

/// Defines constants, whose values are checked too.
macro_rules! c_constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*
        #[allow(dead_code)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

c_constants! {
    RDMA_USER_CM_CMD_CREATE_ID = 0,
    RDMA_USER_CM_CMD_DESTROY_ID = 1,
    RDMA_USER_CM_CMD_BIND_IP = 2,
    RDMA_USER_CM_CMD_RESOLVE_IP = 3,
    RDMA_USER_CM_CMD_RESOLVE_ROUTE = 4,
    RDMA_USER_CM_CMD_QUERY_ROUTE = 5,
    RDMA_USER_CM_CMD_CONNECT = 6,
    RDMA_USER_CM_CMD_LISTEN = 7,
    RDMA_USER_CM_CMD_ACCEPT = 8,
    RDMA_USER_CM_CMD_REJECT = 9,
    RDMA_USER_CM_CMD_DISCONNECT = 10,
    RDMA_USER_CM_CMD_INIT_QP_ATTR = 11,
    RDMA_USER_CM_CMD_GET_EVENT = 12,
    RDMA_USER_CM_CMD_SET_OPTION = 14,
    RDMA_USER_CM_CMD_MIGRATE_ID = 18,
    RDMA_PS_TCP = 0x106,
    RDMA_OPTION_ID = 0,
    RDMA_OPTION_ID_TOS = 0,
    RDMA_OPTION_ID_AFONLY = 2,
    RDMA_IOCTL_MAGIC = 0x1b,
    UVERBS_OBJECT_DEVICE = 0,
    UVERBS_METHOD_INVOKE_WRITE = 0,
    UVERBS_ATTR_CORE_IN = 0,
    UVERBS_ATTR_CORE_OUT = 1,
    UVERBS_ATTR_WRITE_CMD = 2,
    UVERBS_ATTR_F_MANDATORY = 1,
    IB_USER_VERBS_CMD_POST_SEND = 28,
    RDMA_DRIVER_RXE = 14,
    RDMA_DRIVER_SIW = 18,
}
